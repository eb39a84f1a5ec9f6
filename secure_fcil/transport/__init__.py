"""gRPC with mutual TLS, certificates and the tensor codec."""
