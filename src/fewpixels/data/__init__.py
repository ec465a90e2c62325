"""Readers for images, labels and regions."""
