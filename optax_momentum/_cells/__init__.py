"""Grids, and the groups of their cells that share a program."""
