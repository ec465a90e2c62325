"""Where shards are computed: in this process, in local ones, or on a Ray cluster."""
