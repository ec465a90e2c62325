"""Baselines that use only the model's scores."""
