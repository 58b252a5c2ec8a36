"""Named ranges on the timelines of NVTX tools and of torch.profiler."""

from collections.abc import Callable
from typing import Any

import nvtx
from torch.profiler import record_function

from fxsplit_backend import _torch
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece

DOMAIN = "fxsplit"


def in_range(piece: Piece, function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """`function`, with a range named for the piece and its target around each call."""
    if not options.nvtx:
        return function
    name = f"{piece.name} [{'host' if piece.target is None else piece.target.name}]"
    domain = nvtx.get_domain(DOMAIN)
    attributes = domain.get_event_attributes(name)

    def profiled(*args: Any) -> Any:
        if _torch.profiler_is_on():
            with record_function(name):
                return function(*args)
        return function(*args)

    def marked(*args: Any) -> Any:
        domain.push_range(attributes)
        try:
            return profiled(*args)
        finally:
            domain.pop_range()

    tool_attached = isinstance(domain, nvtx.Domain)
    return marked if tool_attached else profiled
