"""Training classifiers and generators, on one loop."""
