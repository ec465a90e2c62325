"""`fp.attack` and `fp.evaluate`, and what they return."""
