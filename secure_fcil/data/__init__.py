"""Readers, the class list and table schema, task streams and client splits."""
