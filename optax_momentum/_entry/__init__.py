"""Layer 5. The entry points, which join the driver to the results."""
