"""The SAIF paper's experiments."""
