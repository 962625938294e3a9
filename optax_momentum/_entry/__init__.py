"""The entry points, which join the other layers."""
