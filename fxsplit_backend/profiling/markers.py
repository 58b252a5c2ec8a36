"""Ranges around the forward of each module, and around blocks of the user's own code."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Self

import torch
from torch import nn

from fxsplit_backend._torch import hooks
from fxsplit_backend._torch.profiler import is_recording
from fxsplit_backend.profiling import sessions
from fxsplit_backend.profiling.layers import DROPOUTS, marker
from fxsplit_backend.profiling.timeline import layer_range, nvtx_domain

_SKIPPED = (nn.Identity, *DROPOUTS)

#: The name of each marked module, by its `id`.
names: dict[int, str] = {}
_lock = threading.RLock()


class LayerMarkers:
    """A model's markers. They stay on until `remove`, or the end of a `with` block."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self._layers = [weakref.finalize(m, names.pop, id(m), None) for m in layers.values()]
        for path, module in layers.items():
            names[id(module)] = path
            if not isinstance(module, _SKIPPED):
                hooks.add_hooks(module, _before_forward, _after_forward)

    @hooks.never_compiled
    def remove(self) -> None:
        """A forward that is under way, in any thread, still closes its ranges."""
        _close_abandoned(sys._getframe())
        with _lock:
            for layer in self._layers:
                if alive := layer.detach():
                    module = alive[0]
                    del names[id(module)]
                    hooks.remove_hook_before(module)
                    _release(module)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def mark_layers(model: nn.Module, prefix: str = "top") -> LayerMarkers:
    """Put a range around each module's forward, for NVTX tools and for torch.profiler.

    Raises ValueError if the model, or a part of it, is marked already.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"mark_layers takes a torch.nn.Module, not a {type(model).__name__}")
    layers = dict(hooks.named_layers(model, prefix))
    with _lock:
        for path, module in layers.items():
            if id(module) in names:
                raise ValueError(
                    f"{path or 'the model'} is already marked, as {names[id(module)]!r}; "
                    "remove those markers first"
                )
        return LayerMarkers(layers)


class mark_block:
    """Mark a block as a layer is marked. Set `result` inside it, to have its shapes follow.

    `module` lends the marker its parameters. In code that torch.compile traces it does nothing.
    """

    @hooks.never_compiled
    def __init__(
        self,
        name: str,
        module: nn.Module | None = None,
        inputs: Any = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.result: Any = None
        self._marked = name, module, inputs, kwargs
        self._call: _Call | None = None

    @hooks.never_compiled
    def __enter__(self) -> Self:
        if not torch.compiler.is_dynamo_compiling() and _is_watched():
            name, module, inputs, kwargs = self._marked
            self._call = _Call(name, module, frame=None)
            self._call.open(inputs, kwargs)
        return self

    @hooks.never_compiled
    def __exit__(self, *exception: object) -> None:
        if self._call is not None:
            call, self._call = self._call, None
            call.close(self.result)


@dataclass(eq=False)
class _Call:
    """An open range. For a forward, `frame` is the one of torch's that runs it."""

    name: str
    module: nn.Module | None
    frame: FrameType | None
    iteration: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    range: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def open(self, inputs: Any, kwargs: Mapping[str, Any] | None) -> None:
        self.range.enter_context(self._marked(inputs=inputs, kwargs=kwargs))
        _thread.calls.append(self)

    def close(self, result: Any) -> None:
        while self in _thread.calls and _thread.calls[-1] is not self:
            _thread.calls[-1].close(None)
        if self in _thread.calls:
            _thread.calls.pop()
            with self.iteration:
                self.range.close()
                with self._marked(outputs=result):
                    pass

    def _marked(self, **shapes: Any) -> contextlib.AbstractContextManager[None]:
        message = marker(self.name, self.module, **shapes)
        return layer_range(self.name, message, lambda: marker(self.name, self.module))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


_thread = _Thread()
#: The forwards of all threads whose ranges are open.
_running: set[_Call] = set()


def _is_watched() -> bool:
    return nvtx_domain() is not None or is_recording() or bool(sessions.STARTED)


@hooks.never_compiled
def _before_forward(module: nn.Module, args: Any, kwargs: Any = None) -> None:
    if torch.compiler.is_dynamo_compiling() or not _is_watched():
        return
    frame = sys._getframe(1)
    _close_abandoned(frame)
    with _lock:
        if id(module) not in names:  # A copy of a marked module, or one just unmarked.
            return
        call = _Call(names[id(module)], module, frame)
        _running.add(call)
    with contextlib.ExitStack() as stack:
        stack.callback(_release, module, call)
        stack.enter_context(sessions.iteration())
        call.open(args, kwargs)
        call.iteration = stack.pop_all()


@hooks.never_compiled
def _after_forward(module: nn.Module, args: Any, result: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or not _running:
        return
    for call in reversed(_thread.calls):
        if call.module is module and call.frame is not None:
            call.close(result)
            return


def _close_abandoned(here: FrameType) -> None:
    """torch runs no hook after a KeyboardInterrupt, which leaves ranges whose forward is over."""
    while _thread.calls and (wanted := _thread.calls[-1].frame) is not None:
        frame: FrameType | None = here
        while frame is not None and frame is not wanted:
            frame = frame.f_back
        if frame is wanted:
            return
        _thread.calls[-1].close(None)


def _release(module: nn.Module, ended: _Call | None = None) -> None:
    """Take the last hook off an unmarked module, once none of its ranges is open."""
    with _lock:
        _running.difference_update([ended])
        if id(module) not in names and all(call.module is not module for call in _running):
            hooks.remove_hook_after(module)
