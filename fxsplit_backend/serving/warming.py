"""`warm_up`: a block whose calls are typical, and after which nothing is left to build."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxsplit_backend.runtime.events import Listener, Span, listening_to_all_graphs
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.piece import AccPiece
from fxsplit_backend.runtime.quantizer import Quantizer
from fxsplit_backend.runtime.steps import Step

#: A shape is hot if it has more than this share of a piece's calls.
_HOT_SHARE = 1 / 3

_under_way: list["_WarmUp"] = []


def is_warming_up() -> bool:
    return bool(_under_way)


@contextlib.contextmanager
def warm_up() -> Iterator[None]:
    """The calls in the block, from any thread, may compile whatever `on_miss` says.

    On leaving it, all that they need is built, checked and tuned.
    """
    calls = _WarmUp()
    with progress(calls) as console:
        _under_way.append(calls)
        try:
            with listening_to_all_graphs(calls):
                yield
        except BaseException:
            calls.abandon()
            raise
        finally:
            _under_way.remove(calls)
        calls.finish()
    if console.is_terminal:
        console.print(calls.summary("warmed up"), highlight=False)


@contextlib.contextmanager
def progress(status: Any) -> Iterator[Any]:
    """Shows `status` during the block, on a terminal. Gives rich's console."""
    from rich.console import Console

    console = Console(stderr=True)
    with console.status(status) if console.is_terminal else contextlib.nullcontext():
        yield console


class _WarmUp(Listener):
    """Keeps the last call of each graph, and of each shape of a piece that may be hot."""

    def __init__(self) -> None:
        self._start, self._doing = time.monotonic(), "warming up"
        self._graphs: dict[CompiledGraph, Sequence[Any]] = {}
        self._quantizers: dict[Quantizer, None] = {}
        self._counts: dict[AccPiece, Counter[tuple[int, ...]]] = defaultdict(Counter)
        self._examples: dict[AccPiece, dict[tuple[int, ...], Sequence[Any]]] = defaultdict(dict)

    def call_arrives(self, graph: CompiledGraph, args: Sequence[Any]) -> None:
        if graph.captured.kind == "inference":
            self._graphs[graph] = list(args)

    def piece_runs(self, step: Step, args: Sequence[Any]) -> Span:
        if isinstance(piece := step.runner, AccPiece):
            piece.sample(args)
            if piece.quantizer is not None:
                self._quantizers[piece.quantizer] = None
        if isinstance(piece, AccPiece) and (sizes := piece.sizes_of(args)):
            self._counts[piece][sizes] += 1
            examples = {**self._examples[piece], sizes: args}
            self._examples[piece] = {s: examples[s] for s in self._hot(piece) if s in examples}
        return super().piece_runs(step, args)

    def _hot(self, piece: AccPiece) -> list[tuple[int, ...]]:
        """One call says little about lengths, so it counts only if just the batch changes."""
        counts = self._counts[piece]
        often = [(s, n) for s, n in counts.most_common(2) if n > _HOT_SHARE * counts.total()]
        return [sizes for sizes, count in often if count > 1 or len(sizes) == 1]

    @torch.no_grad()
    def finish(self) -> None:
        self._doing = "finishing the engines"
        for graph, args in self._graphs.items():
            # It may be a call that raised, and that the caller has dealt with.
            with contextlib.suppress(IndexError, RuntimeError):
                graph.settle(args)
        self._doing = "quantizing"
        for quantizer in self._quantizers:
            quantizer.calibrate()
        self._doing = "trying engines for fixed shapes"
        for piece, examples in self._examples.items():
            for args in examples.values():
                piece.specialise(args)

    def abandon(self) -> None:
        for quantizer in self._quantizers:
            quantizer.samples = {}

    def summary(self, doing: str) -> str:
        seconds = time.monotonic() - self._start
        return f"fxsplit: {doing}: {len(self._graphs)} graph(s), {seconds:.0f} s"

    def __rich__(self) -> str:
        return self.summary(self._doing)
