"""Compares an engine with the host, finds the nodes at fault, and writes scripts that show it."""
