"""How many CPU threads to use: the user's number, or else torch's within the container's quota.

torch and both engines count the machine's cores. Under a quota, so many threads use up the
process's time early in each period, and the kernel stops them all until the next.
"""

import functools
import os
from collections.abc import Callable
from typing import TypeVar

import torch

from fxsplit_backend._torch.threads import in_a_new_thread, is_count_set, on_threads
from fxsplit_backend.files.cgroups import cpu_quota

Result = TypeVar("Result")

_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@functools.cache
def _limit() -> int | None:
    """The quota to the nearest whole CPU. None without one, or if a variable gives a number."""
    if any(map(os.environ.get, _VARIABLES)) or (quota := cpu_quota()) is None:
        return None
    return max(int(quota + 0.5), 1)


def _count_in_this_thread() -> int:
    count, limit = torch.get_num_threads(), _limit()
    return count if limit is None or count <= limit or is_count_set() else limit


def engine_threads() -> int:
    """The number of threads for a new engine. It is the same in whichever thread builds it."""
    return in_a_new_thread(_count_in_this_thread)


def within_quota(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, with torch's operators limited to the quota in the calling thread while it runs.

    Without a quota, it is `function` itself.
    """
    if _limit() is None:
        return function
    return lambda *args: on_threads(_count_in_this_thread(), function, *args)
