"""Finds a faster way to run a piece, by timing."""
