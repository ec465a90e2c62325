"""Fine-tuning a classifier against sparse changes."""
