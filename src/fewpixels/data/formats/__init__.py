"""Decoding one file: an image, a radar chip or an array."""
