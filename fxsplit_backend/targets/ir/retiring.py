"""Frees the engine of a graph with fixed shapes once Dynamo has replaced it by a general one.

Each compiled model holds its own packed copy of the weights. Dynamo keeps the first graph of a
model for good, although it seldom runs again after the shapes have changed.
"""

import threading
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from fxsplit_backend import _torch
from fxsplit_backend.targets.ir.call import Allocate, Session
from fxsplit_backend.targets.ir.program import Program

_fixed: "weakref.WeakSet[_Retirable]" = weakref.WeakSet()


def session_for(program: Program, compile_it: Callable[[], Session]) -> Session:
    inputs = [port for _, port in program.inputs()]
    largest = max(program.weights, key=lambda weight: weight.numel(), default=None)
    if largest is None:
        return compile_it()
    ports = [(port.dtype, len(port.sizes)) for port in (*inputs, *program.result_ports)]
    family = _torch.address(largest), tuple(port for port in ports if port[1] > 1)
    if all(port.is_fixed for port in inputs):
        _fixed.add(session := _Retirable(family, compile_it))
        return session
    for earlier in [other for other in _fixed if other.family == family]:
        _fixed.discard(earlier)  # If it is needed again, it stays.
        earlier.session = None
    return compile_it()


class _Retirable:
    def __init__(self, family: Hashable, compile_it: Callable[[], Session]) -> None:
        self.family, self._compile_it, self._lock = family, compile_it, threading.Lock()
        self.session: Session | None = compile_it()

    def run(
        self, inputs: list[np.ndarray], results: list[np.ndarray | None], allocate: Allocate
    ) -> None:
        session = self.session
        if session is None:
            with self._lock:  # Several first calls at once can deadlock an engine.
                session = self.session or self._compile_it()
                session.run(inputs, results, allocate)
                self.session = session
        else:
            session.run(inputs, results, allocate)
