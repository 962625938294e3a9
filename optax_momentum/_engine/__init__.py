"""The plan, the kernel, and a population of runs on devices."""
