"""The run folder on disk: its manifest, its shards and their migrations."""
