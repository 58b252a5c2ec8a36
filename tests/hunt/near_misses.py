"""The patterns that engines fuse, as they are and with a detail or two changed."""

from tests.hunt import macros
from tests.hunt.mutations import EXPOSED, mutate
from tests.hunt.patterns import AFTER, BEFORE, PATTERNS

_SIZES = (1, 2, 3, 4, 4, 6, 8, 8, 16, 17)
_WIDTHS = (2, 4, 7, 8, 16, 16, 24, 32, 64, 72)
_SECOND_KINDS = ("wide", "wide", "small", "small", "uneven", "whole", "tails", "uniform", "flat")
_SECOND_KINDS += ("large", "offset", "zeros", "near zero")


def write(b):
    name = b.pick(*(name for name, rows in PATTERNS.items() for _ in range(len(rows) + 4)))
    ranks, pattern = b.pick(*PATTERNS[name])
    changes = []

    def near_miss(b):
        tree = macros.choose(b, pattern)
        changes[:] = filter(None, [mutate(b, tree) for _ in range(b.pick(0, 1, 1, 1, 1, 2))])
        return macros.expand(b, tree)

    while True:
        shape = shape_of_rank(b, int(b.pick(*ranks)))
        kinds = [b.pick("normal", "wide"), b.pick(*_SECOND_KINDS)]
        b.start(shape, kinds, list({0, max(len(shape) - 2, 0)}), channels_last=b.chance(0.15))
        b.keep()
        if b.chance(0.3):
            _add_one_of(b, BEFORE)
        if b.attempt(near_miss):
            break
    if b.chance(0.4):
        _add_one_of(b, AFTER)
    elif b.chance(0.2):
        rows = [row for rows in PATTERNS.values() for row in rows]
        _add_one_of(b, [pattern for ranks, pattern in rows if str(len(b.shape)) in ranks] or AFTER)
    return b.finish(f"near {name}: {', '.join(changes) or 'unchanged'}", also=[EXPOSED])


def shape_of_rank(b, rank):
    """Often with equal sizes, so that a wrong axis still broadcasts."""
    if b.chance(0.4):
        side = b.pick(*((2, 4, 8, 16, 32), (2, 4, 8, 16), (4, 8), (2, 4))[max(rank - 2, 0)])
        return [b.pick(side, side, 1) if rank > 2 else side, *[side] * (rank - 1)]
    if rank == 5:
        return [b.pick(1, 2), *b.random.choices(_SIZES[:8], k=4)]
    batch = [b.pick(1, 1, 2, 3)] if rank > 2 else []
    middle = b.random.choices(_SIZES, k=rank - 1 - len(batch))
    if middle and b.chance(0.15):
        middle[b.pick(0, -1)] = b.pick(32, 64, 70)
    return [*batch, *middle, b.pick(*_WIDTHS)]


def _add_one_of(b, patterns):
    b.attempt(lambda b: macros.expand(b, macros.choose(b, b.pick(*patterns))))
