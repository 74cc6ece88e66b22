"""Real runs on generated batches: training, verifying and calibrating."""
