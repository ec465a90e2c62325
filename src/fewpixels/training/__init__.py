"""Training classifiers and generators, and hardening. Each is a `Task` that `loop.fit` trains."""
