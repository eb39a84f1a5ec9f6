"""Exports a trained model, and labels new inputs with it."""
