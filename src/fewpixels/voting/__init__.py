"""Models that vote over disjoint views of an image, and the radius that their vote proves."""
