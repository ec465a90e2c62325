"""The threat model, the images under attack, and the judge."""
