"""The baselines of the FSAA paper."""
