"""Ranking, pruning and tuning: policies that drive a population."""
