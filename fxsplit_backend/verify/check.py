"""Runs an engine on a real call, beside the host."""

import contextlib
import traceback
from collections.abc import Iterator
from time import perf_counter

import torch

from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.errors import Declined, is_out_of_memory
from fxsplit_backend.graph.values import SAVED, is_weight
from fxsplit_backend.targets.build import Engine, Example, Fault, Results
from fxsplit_backend.verify.compare import difference
from fxsplit_backend.verify.measures import relative_error
from fxsplit_backend.verify.side_by_side import generators_of


@contextlib.contextmanager
def enough_memory() -> Iterator[None]:
    """Ends the block quietly if memory runs out, which loses a check but not the call."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the check's tensors.


def run_on_host(example: Example) -> Results:
    """PyTorch's results or PyTorch's error, with the random state left where it was."""
    with RandomState(generators_of(example.module)):
        results: Results = example.on_host()
    return results


def check(
    engine: Engine, example: Example, *, compare: bool = True, times: list[float] | None = None
) -> Results | Declined | Fault:
    """The engine's results, if they are well formed and, with `compare`, equal to the host's.

    The engine goes first, so a call that it declines costs no run on the host. The random state
    moves on only if results are returned. `times` is given the engine's seconds.
    """
    module = example.module
    before = RandomState(generators_of(module))
    originals = _copies_of_inputs(example) if compare else []
    start, got = perf_counter(), engine.run(example.inputs)
    if times is not None:
        times.append(perf_counter() - start)
    wrote = _undo_writes(originals)
    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    if isinstance(got, Declined | Fault):
        outcome = got
    elif wrote:
        outcome = Fault("run", "it wrote to one of its inputs")
    elif not isinstance(got, tuple | list) or len(got) != count:
        found = len(got) if isinstance(got, tuple | list) else f"a {type(got).__name__}"
        outcome = Fault("run", f"expected a tuple of {count} result(s), got {found}")
    elif compare and (wrong := differs(example, got, before)):
        outcome = Fault("compare", wrong, results=tuple(got))
    else:
        return got
    before.restore()
    return outcome


def differs(
    example: Example, got: Results, before: RandomState | None, *, times: list[float] | None = None
) -> str | None:
    """How an engine's results are wrong, if they are. The random state then goes back to `before`,
    where it was when the engine began."""
    rewind = (before or RandomState(())).restore
    with RandomState(generators_of(example.module)):
        wrong = difference(example.module, example.args, got, rewind, times)
    if wrong is not None:
        rewind()
    return wrong


def try_out(engine: Engine | Fault, example: Example) -> Declined | Fault | None:
    """What is wrong with an engine that was built only to be checked, if anything."""
    with RandomState(generators_of(example.module)):
        outcome = engine if isinstance(engine, Fault) else check(engine, example)
    return outcome if isinstance(outcome, Declined | Fault) else None


_Copies = list[tuple[torch.Tensor, torch.Tensor]]


def _copies_of_inputs(example: Example) -> _Copies:
    """Copies the inputs, so that an engine's writes to them can be undone.

    A backward graph's are not copied: they are all the activations, and may not fit twice.
    """
    nodes = example.module.graph.find_nodes(op="placeholder")
    if any(SAVED in node.meta for node in nodes):
        return []
    given = [arg for node, arg in zip(nodes, example.args, strict=True) if not is_weight(node)]
    plain = [t for t in given if type(t) is torch.Tensor and t.layout == torch.strided]
    return [(t, t.clone()) for t in plain if not t.is_meta and 0 not in t.stride()]


def _undo_writes(originals: _Copies) -> bool:
    """Restores the inputs that changed, and says whether any did. A NaN is no change."""
    written = [
        (t, old) for t, old in originals if not torch.equal(t, old) and relative_error(t, old)
    ]
    with torch.inference_mode():
        for tensor, old in written:
            tensor.copy_(old)
    return bool(written)
