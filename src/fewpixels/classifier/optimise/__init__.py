"""A faster copy of the model for the search. The judge never uses it."""
