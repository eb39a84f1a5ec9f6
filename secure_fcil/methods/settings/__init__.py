"""The built-in methods' keys. Nothing here imports torch, so that a wrong key is refused at once."""
