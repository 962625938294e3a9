"""Layer 3. Many runs: the cells, the plan and the one driver, which returns plain arrays."""
