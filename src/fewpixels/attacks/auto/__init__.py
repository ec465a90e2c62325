"""The default attack and its stages."""
