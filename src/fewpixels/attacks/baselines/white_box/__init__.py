"""Baselines that use the model's gradients."""
