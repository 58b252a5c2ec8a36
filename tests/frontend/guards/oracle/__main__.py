"""Compares many verdicts with Dynamo's: `python -m tests.frontend.guards.oracle --start SEED`."""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import fxsplit_backend as fxsplit
from tests.frontend.guards.oracle.trial import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--start", type=int, default=0, help="the first seed")
parser.add_argument("--models", type=int, default=50, help="each gets 100 changes, 50 when loaded")
arguments = parser.parse_args()

warnings.simplefilter("error", fxsplit.FxsplitWarning)
counts, failures = Counter(), 0
with tempfile.TemporaryDirectory() as folder:
    for seed in range(arguments.start, arguments.start + arguments.models):
        try:
            counts += run(seed, Path(folder, "model.fxsplit"), new=50, serving=35, loaded=15)
        except AssertionError as error:
            failures += 1
            print(error, flush=True)
for (kind, is_reused), count in sorted(counts.items()):
    print(f"{kind}: {count} changes {'kept' if is_reused else 'left'} the trace")
print(f"{counts.total()} changes agree with Dynamo; {failures} model(s) had one that does not")
sys.exit(failures > 0)
