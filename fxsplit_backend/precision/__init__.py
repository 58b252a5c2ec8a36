"""Chooses which layers of a piece compute in a lower precision."""
