"""The private-data handle, differential privacy and encrypted sums."""
