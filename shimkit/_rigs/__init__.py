"""What only reproducers and tests need. No training job loads it."""
