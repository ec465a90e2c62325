"""Loading classifiers and their weights."""
