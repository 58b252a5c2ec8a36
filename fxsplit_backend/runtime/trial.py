"""Lowers a graph and tries it on real arguments, beside the host."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend.errors import Declined
from fxsplit_backend.plan.values import is_opaque, is_random, tensors_of
from fxsplit_backend.runtime.compare import excess, shaken_results
from fxsplit_backend.target import Region, Target

#: Frozen weights, by the position of the argument that each stands for.
Frozen = Mapping[int, torch.Tensor]


@dataclass(frozen=True)
class Fault:
    stage: Literal["lower", "run", "compare"]
    detail: str
    cause: BaseException | None = None

    @staticmethod
    def raised(stage: Literal["lower", "run"], error: Exception) -> "Fault":
        message = " ".join(str(error).split())
        return Fault(stage, f"{type(error).__name__}: {message[:600].rstrip('.')}", error)

    def __str__(self) -> str:
        return self.detail if self.stage == "compare" else f"failed to {self.stage} ({self.detail})"


class RandomState:
    """torch's generators as they are now. A graph that draws nothing leaves them to other threads."""

    def __init__(self, module: GraphModule) -> None:
        nodes = module.graph.nodes
        generators = []
        if any(is_random(node) or is_opaque(node) for node in nodes):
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
    target: Target, module: GraphModule, frozen: Frozen, args: Sequence[Any]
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
        with RandomState(module):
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
    before = RandomState(module)

    def shake() -> Any:
        with RandomState(module):
            before.restore()
            return shaken_results(module, args)

    try:
        got = engine(*inputs)
    except Exception as error:
        before.restore()
        if isinstance(error, Declined):
            raise
        return Fault.raised("run", error)
    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    if not isinstance(got, tuple | list) or len(got) != count:
        fault = Fault("run", f"expected a tuple of {count} result(s), got a {type(got).__name__}")
    elif want is not None and (wrong := excess(module, got, want, shake)):
        fault = Fault("compare", _difference(*wrong))
    else:
        return tuple(got)
    before.restore()
    return fault


def _difference(error: float, allowed: float) -> str:
    if error == float("inf"):
        return "differs from PyTorch in shape, dtype, NaNs or infinities"
    if allowed == 0:
        return f"differs from PyTorch in {error:.1e} of its integer or boolean elements"
    return f"differs from PyTorch by {error:.1e} (allowed {allowed:.0e})"
