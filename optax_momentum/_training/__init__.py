"""One run's training step, its batches and its scores."""
