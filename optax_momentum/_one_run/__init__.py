"""Layer 2. One run: the problem, its batches, one step, the score and the curvature."""
