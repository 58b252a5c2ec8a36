"""Builds engines, holds them, and chooses the `Spec` to build: its precision, or its target."""
