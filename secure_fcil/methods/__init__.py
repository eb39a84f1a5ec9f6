"""One file per method. A method knows nothing of gRPC, keys or accountants."""
