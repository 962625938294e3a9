"""Faster forms of a program that give the same values, to rounding."""
