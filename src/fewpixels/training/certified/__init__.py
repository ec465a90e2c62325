"""Training a model that can be certified."""
