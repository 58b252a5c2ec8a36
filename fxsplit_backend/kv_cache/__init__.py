"""Finds KV caches in a graph, and extends them in place on an engine."""
