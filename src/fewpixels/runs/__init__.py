"""Computing shards, keeping them in a run folder, and reading that folder back."""
