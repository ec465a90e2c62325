"""Other authors' attacks, to compare with under the same judge."""
