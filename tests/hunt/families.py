"""From a seed to its family and its program."""

import itertools

import torch

from tests.hunt import hard_values, kernels, near_misses, padding, windows
from tests.hunt.builder import Builder

FAMILIES = {
    "windows": windows.write,
    "near_misses": near_misses.write,
    "hard_values": hard_values.write,
    "padding": padding.write,
    "kernels": kernels.write,
}
_TURNS = ("windows", "near_misses", "hard_values", "near_misses", "windows", "padding")
_TURNS += ("windows", "near_misses", "hard_values", "kernels", "windows", "padding")


def family_of(seed):
    return _TURNS[seed % len(_TURNS)]


def seeds_of(family, start, count):
    """The first `count` from `start` on. With no family, all seeds count."""
    seeds = (seed for seed in itertools.count(start) if family in (None, family_of(seed)))
    return list(itertools.islice(seeds, count))


@torch.no_grad()
def program_for(seed):
    return FAMILIES[family_of(seed)](Builder(seed))
