"""Training a one-step generator against a classifier."""
