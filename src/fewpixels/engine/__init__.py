"""The wrapped model, its tuned copy, health checks and the bookkeeping of a search."""
