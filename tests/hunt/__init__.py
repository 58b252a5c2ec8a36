"""A search for wrong results and crashes with seeded programs: `python -m tests.hunt --help`."""
