"""Compiled graphs and their options as bytes, for `save` and for torch's own ways to store them."""
