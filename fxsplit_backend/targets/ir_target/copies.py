"""Keeps count of the engines that hold a model's weights, and frees those that were replaced.

An engine packs its constants into a copy of its own. Dynamo keeps the first graph of a model for
good, although it seldom runs again once the shapes have changed and a general graph has been made.
"""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from fxsplit_backend import _torch
from fxsplit_backend.ir.program import Program
from fxsplit_backend.targets.ir_target.call import Allocate, Session

#: An engine is not worth freeing if its own weights are below this share of its shared ones.
_NOTABLE = 1 / 8
_WORTH_TRIMMING = 16 << 20

_holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()


def make_room(target: Hashable, program: Program) -> int:
    """Free the engines that `program` replaces. Returns how many still hold its weights."""
    model = _model(target, program)
    others = [holder for holder in _holders if model is not None and holder.model == model]
    for other in others:
        if other.replaceable and other.ranks == _ranks(program) and not _is_fixed(program):
            other.replaceable, other.session = False, None  # If it is needed again, it stays.
    return sum(other.session is not None for other in others)


class Holder:
    """A session that is compiled again if it is called after `make_room` has freed it."""

    def __init__(
        self, target: Hashable, program: Program, compile_it: Callable[[], Session]
    ) -> None:
        self.model, self.ranks = _model(target, program), _ranks(program)
        notable = program.size_of("constant") > _NOTABLE * program.size_of("shared")
        self.replaceable = notable and _is_fixed(program)
        self._compile_it = compile_it if self.replaceable else None
        self._lock = threading.Lock()
        self.session: Session | None = compile_it()
        if program.size_of("constant") > _WORTH_TRIMMING:
            _trim_heap()
        _holders.add(self)

    def run(
        self, inputs: list[np.ndarray], results: list[np.ndarray | None], allocate: Allocate
    ) -> None:
        session = self.session
        if session is None:
            assert self._compile_it is not None
            with self._lock:  # Several first calls at once can deadlock an engine.
                session = self.session or self._compile_it()
                session.run(inputs, results, allocate)
                self.session = session
        else:
            session.run(inputs, results, allocate)


def _trim_heap() -> None:
    """Compiling frees several copies of the weights, which glibc would keep from the system."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _model(target: Hashable, program: Program) -> Hashable:
    """A model is known by its largest weight."""
    largest = max(program.weights, key=lambda weight: weight.numel(), default=None)
    return None if largest is None else (target, _torch.address(largest))


def _ranks(program: Program) -> Hashable:
    ports = [*(port for _, port in program.inputs()), *program.result_ports]
    return tuple((port.dtype, len(port.sizes)) for port in ports if len(port.sizes) > 1)


def _is_fixed(program: Program) -> bool:
    return all(port.is_fixed for _, port in program.inputs())
