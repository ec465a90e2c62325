"""Attacking a batch, evaluating a data set, and the run folder."""
