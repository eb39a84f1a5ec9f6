"""Trains and attacks a grid of settings, and sets privacy against accuracy."""
