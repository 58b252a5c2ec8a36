"""Serves a call with odd strides by the trace of a dense one.

Only a trace that allows the copies ever runs on them. All else gets the arguments themselves.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.nn import Module

from fxsplit_backend._torch.asking import ask_about, is_in_eager
from fxsplit_backend._torch.frames import Answer, Frame
from fxsplit_backend.frontend.bytecode import key_of
from fxsplit_backend.frontend.guards import Watches
from fxsplit_backend.serving.accelerator import Accelerator
from fxsplit_backend.serving.odd_strides import OddArguments


class OnCopies:
    """For the module at `path`, whose calls start in `function`."""

    def __init__(
        self,
        accelerator: Accelerator,
        module: Module,
        path: str,
        function: FunctionType,
        watches: Watches,
    ) -> None:
        self._accelerator, self._module, self._path = accelerator, module, path
        self._function, self._key, self._watches = function, key_of(function.__code__), watches
        #: The kinds of call whose trace has turned out to allow no copies.
        self._refused: set[tuple[Any, ...]] = set()

    def serve(self, args: Any, kwargs: Any, as_it_is: Callable[[], Any]) -> Any:
        """Makes the call, and may trace. One that copies do not help is left to `as_it_is`."""
        if not (odd := OddArguments(args, kwargs)).needs:
            return as_it_is()
        if (run := self._shortcut(odd)) is not None:
            return run()
        kind = *odd.needs.items(), *kwargs
        if kind in self._refused or (dense := odd.dense(odd.needs)) is None:
            return as_it_is()
        with self._accelerator.history.call(self._path, self._module, *dense):
            answer = self._loaded_answer(args, kwargs) or self._ask(dense, lambda _, usual: usual())
            if is_in_eager(answer):
                return self._function(self._module, args, kwargs)
            if (run := self._shortcut(odd)) is not None:
                return run()
        if answer is not None:
            self._refused.add(kind)
        return as_it_is()

    def _shortcut(self, odd: OddArguments) -> Callable[[], Any] | None:
        for trace in self._accelerator.traces.get(self._key, ()):
            if trace.shortcut and (dense := odd.dense(trace.shortcut[0].stored.whole.copyable)):
                arguments = {"self": self._module, "args": dense[0], "kwargs": dense[1]}
                if trace.shortcut[0].fits(arguments, self._watches):
                    return functools.partial(trace.shortcut[1], self._module, *dense)
        return None

    def _loaded_answer(self, args: Any, kwargs: Any) -> Answer | None:
        """A trace that has no shortcut yet may fit the call as it is."""
        traces = [t for t in self._accelerator.traces.get(self._key, ()) if t.shortcut is None]

        def if_one_fits(frame: Frame, answer: Callable[[], Answer]) -> Answer | None:
            return answer() if any(trace.fits(frame) for trace in traces) else None

        return self._ask((args, kwargs), if_one_fits) if traces else None

    def _ask(self, call: tuple[Any, Any], ask: Callable[..., Answer | None]) -> Answer | None:
        return ask_about(self._accelerator.compile, self._function, (self._module, *call), ask)
