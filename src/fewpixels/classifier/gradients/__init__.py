"""Useful gradients where the model's own are missing or mislead."""
