"""The FSAA paper's experiments."""
