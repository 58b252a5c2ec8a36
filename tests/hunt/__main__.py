"""Runs seeded programs on a target with `verify` off, and prints each wrong result and crash."""

import argparse
import re
import sys
import time
from collections import Counter

from tests.hunt.children import hunt
from tests.hunt.families import FAMILIES, program_for, seeds_of

_LEAST_SHARE = 0.9
_REASONS_SHOWN = 8


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.hunt", description=__doc__)
    parser.add_argument("target", help="openvino, onnxruntime or any other target's name")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many programs to run")
    parser.add_argument("--seed", type=int, nargs="+", help="print and run these programs alone")
    parser.add_argument("--family", choices=FAMILIES, help="skip the seeds of other families")
    parser.add_argument("--jobs", type=int, default=1, help="how many children run at once")
    given = parser.parse_args(arguments)
    seeds = given.seed or seeds_of(given.family, given.start, given.count)

    start, found, reasons, nodes, on_engine = time.monotonic(), [], Counter(), 0, 0
    packed = 0
    for seed, text, outcome in hunt(given.target, program_for, seeds, given.jobs):
        nodes, on_engine = nodes + outcome.nodes, on_engine + outcome.on_engine
        packed += outcome.is_packed
        reasons.update({re.sub(r"\s+", " ", reason)[:160] for reason in outcome.left_to_host})
        found += [seed] if outcome.finding else []
        if outcome.finding or given.seed:
            print(f"seed {seed}: {outcome.finding or 'right'}\n{text}\n", flush=True)

    share = on_engine / max(nodes, 1)
    for reason, count in reasons.most_common(_REASONS_SHOWN):
        print(f"on the host in {count} programs: {reason}")
    print(
        f"{len(seeds)} programs on {given.target} in {time.monotonic() - start:.0f} s: "
        f"{len(found)} findings; {share:.1%} of {nodes} nodes ran on the engine; "
        f"{packed} programs had their padding packed away"
    )
    if found:
        print(f"replay: {parser.prog} {given.target} --seed", *found)
    return int(bool(found) or (share < _LEAST_SHARE and not given.seed))


if __name__ == "__main__":
    sys.exit(main())
