"""Figures that are computed from a stored run."""
