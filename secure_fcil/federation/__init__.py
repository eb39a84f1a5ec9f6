"""The server loop, the client loop, checkpoints and the one-machine launcher."""
