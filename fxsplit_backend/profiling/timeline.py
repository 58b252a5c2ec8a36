"""The two timelines that a range goes to: an NVTX tool's, and torch.profiler's."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from torch.profiler import record_function

from fxsplit_backend._torch.profiler import is_recording
from fxsplit_backend.errors import warn

#: NVTX keeps each distinct message for ever, so a layer gets only so many, as does the process.
MESSAGES_PER_LAYER = 512
MESSAGES_IN_ALL = 100_000


@functools.cache
def nvtx_domain(name: str | None = None) -> Any:
    """None when no tool is attached. A tool attaches as the process starts, or never."""
    try:
        import nvtx
    except ImportError:  # It has no wheel for some systems, such as macOS.
        if "NVTX_INJECTION64_PATH" in os.environ:
            warn("An NVTX tool is attached, but gets no ranges: pip install nvtx")
        return None
    domain = nvtx.get_domain(name)
    return domain if nvtx.enabled() and isinstance(domain, nvtx.Domain) else None


def profiler_range(message: str) -> contextlib.AbstractContextManager[object]:
    """torch writes names into its JSON unescaped, so what would break it is percent-encoded."""
    if not is_recording():
        return contextlib.nullcontext()
    return record_function(re.sub(r'[^ -~]|["\\]', lambda found: quote(found[0]), message))


class _Budget:
    def __init__(self) -> None:
        self._messages: dict[str, set[str]] = {}
        self._total = 0
        self._warned = False

    def admit(self, layer: str, message: str, shorter: Callable[[], str]) -> str:
        """`message` if it is known or there is room for it, else one that is."""
        known = self._messages.get(layer, ())
        if message in known:
            return message
        if len(known) >= MESSAGES_PER_LAYER or self._total >= MESSAGES_IN_ALL:
            if not self._warned:
                self._warned = True
                warn(
                    f"NVTX keeps every distinct message in memory, so from {layer} on, markers "
                    "with new shapes go without them. torch.profiler's traces have them all."
                )
            return shorter() if known or self._total < MESSAGES_IN_ALL else "{'Module': '...'}"
        self._messages.setdefault(layer, set()).add(message)
        self._total += 1
        return message


_budget = _Budget()


@contextlib.contextmanager
def layer_range(layer: str, message: str, without_shapes: Callable[[], str]) -> Iterator[None]:
    """A range in NVTX's default domain, where vLLM's markers are."""
    domain = nvtx_domain()
    if domain is not None:
        domain.push_range(message=_budget.admit(layer, message, without_shapes))
    try:
        with profiler_range(message):
            yield
    finally:
        if domain is not None:
            domain.pop_range()
