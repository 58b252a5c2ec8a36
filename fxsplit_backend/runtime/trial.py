"""Lowers a graph and tries it on real arguments, beside the host."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend.errors import Declined
from fxsplit_backend.graph.values import is_opaque, is_random, is_weight, tensors_of
from fxsplit_backend.runtime.lowering import Lowering
from fxsplit_backend.target import Region, Target
from fxsplit_backend.verify.compare import difference, relative_error

#: Frozen weights, by the position of the argument that each stands for.
Frozen = Mapping[int, torch.Tensor]

#: Of a longer message from an engine, half of this is kept from each end.
_LONGEST_MESSAGE = 1000


@dataclass(frozen=True)
class Fault:
    stage: Literal["lower", "run", "compare"]
    detail: str
    cause: BaseException | None = None
    #: What the engine returned, if that was wrong.
    results: tuple[Any, ...] | None = None

    @staticmethod
    def raised(stage: Literal["lower", "run"], error: Exception) -> "Fault":
        message = " ".join(str(error).split())
        if len(message) > _LONGEST_MESSAGE:
            message = (
                f"{message[: _LONGEST_MESSAGE // 2]} [...] {message[-_LONGEST_MESSAGE // 2 :]}"
            )
        return Fault(stage, f"{type(error).__name__}: {message.rstrip('.')}", error)

    def __str__(self) -> str:
        return self.detail if self.stage == "compare" else f"failed to {self.stage} ({self.detail})"


class RandomState:
    """torch's generators as they are now.

    A graph that draws nothing leaves them to other threads, unless `always` is set: an engine may
    draw while it compiles.
    """

    def __init__(self, module: GraphModule, *, always: bool = False) -> None:
        nodes = module.graph.nodes
        generators = []
        if always or any(is_random(node) or is_opaque(node) for node in nodes):
            gpus = {t.device.index for node in nodes for t in tensors_of(node) if t.is_cuda}
            generators = [
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ]
        self._states = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_exception: object) -> None:
        self.restore()


def lower(
    target: Target | Lowering, module: GraphModule, frozen: Frozen, args: Sequence[Any]
) -> Callable[..., Any] | Fault:
    """The target gets a copy of `module`, so that the host can still run the original."""
    own = copy.deepcopy(module)
    placeholders = own.graph.find_nodes(op="placeholder")
    first_call = placeholders[-1].next if placeholders else None
    for position, weight in frozen.items():
        name = f"weight_{position}"
        own.register_buffer(name, _torch.lazy_clone(weight))
        with own.graph.inserting_before(first_call):
            attribute = own.graph.get_attr(name)
        attribute.meta = placeholders[position].meta
        placeholders[position].replace_all_uses_with(attribute)
        own.graph.erase_node(placeholders[position])
    own.recompile()
    inputs = tuple(arg for position, arg in enumerate(args) if position not in frozen)
    try:
        with RandomState(module, always=True):
            return target.lower(Region(own, inputs))
    except Exception as error:
        return Fault.raised("lower", error)


def run_on_host(module: GraphModule, args: Sequence[Any]) -> Any:
    """The reference results, with the random state left where it was."""
    with RandomState(module):
        return module.forward(*args)


def check(
    engine: Callable[..., Any],
    module: GraphModule,
    frozen: Frozen,
    args: Sequence[Any],
    want: Sequence[Any] | None,
) -> tuple[Any, ...] | Fault:
    """The engine's results, if it runs and they match `want`. `Declined` passes through.

    The random state moves on only if results are returned.
    """
    inputs = [arg for position, arg in enumerate(args) if position not in frozen]
    before = RandomState(module, always=True)
    originals = [] if want is None else _copies_of_inputs(module, args)
    try:
        got = engine(*inputs)
    except Exception as error:
        before.restore()
        _undo_writes(originals)
        if isinstance(error, Declined):
            raise
        return Fault.raised("run", error)

    @contextlib.contextmanager
    def same_draws() -> Iterator[None]:
        with RandomState(module, always=True):
            before.restore()
            yield

    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    if _undo_writes(originals):
        fault = Fault("run", "it wrote to one of its inputs")
    elif not isinstance(got, tuple | list) or len(got) != count:
        found = len(got) if isinstance(got, tuple | list) else f"a {type(got).__name__}"
        fault = Fault("run", f"expected a tuple of {count} result(s), got {found}")
    elif want is not None and (wrong := difference(module, args, got, want, same_draws)):
        fault = Fault("compare", wrong, results=tuple(got))
    else:
        return tuple(got)
    before.restore()
    return fault


_Copies = list[tuple[torch.Tensor, torch.Tensor]]


def _copies_of_inputs(module: GraphModule, args: Sequence[Any]) -> _Copies:
    """An engine that writes to its inputs must not spoil the caller's, or the search's."""
    pairs = zip(module.graph.find_nodes(op="placeholder"), args, strict=True)
    tensors = [arg for node, arg in pairs if type(arg) is torch.Tensor and not is_weight(node)]
    plain = [t for t in tensors if t.layout == torch.strided and not t.is_meta]
    return [(t, t.clone()) for t in plain if 0 not in t.stride()]


def _undo_writes(originals: _Copies) -> bool:
    """Returns whether there were any. NaNs are unequal to themselves, hence the second test."""
    written = [
        (t, old) for t, old in originals if not torch.equal(t, old) and relative_error(t, old)
    ]
    with torch.inference_mode():
        for tensor, old in written:
            tensor.copy_(old)
    return bool(written)
