"""The user's model, checked and made ready to attack."""
