"""Runs torch's own operator and module samples on a target, with nothing to hide a fault.

`SweepTests` runs a seeded slice, and `python -m fxsplit_backend.testing.sweep TARGET` the whole.
"""
