"""The one function that builds an engine, and the one that calls it. Neither raises its errors."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch.host import for_the_host
from fxsplit_backend._torch.symbolic import with_sizes
from fxsplit_backend._torch.tracing import lowering
from fxsplit_backend.errors import Declined, Unsuited
from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.ir.definitions import change_values
from fxsplit_backend.ir.program import Padding
from fxsplit_backend.target import Lowered, Region, Spec, Target

Results = Sequence[Any]

#: Of a longer message from an engine, half of this is kept from each end.
_LONGEST_MESSAGE = 1000


@dataclass(frozen=True)
class Example:
    """A graph and one call's arguments. `frozen` has the weights to make constants, by position."""

    module: GraphModule
    args: Sequence[Any]
    frozen: Mapping[int, torch.Tensor]

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The arguments that an engine takes."""
        return tuple(arg for position, arg in enumerate(self.args) if position not in self.frozen)

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """By their names in a region."""
        return {f"weight_{position}": weight for position, weight in self.frozen.items()}

    def on_host(self) -> Any:
        """PyTorch's results."""
        return for_the_host(self.module).forward(*self.args)

    def region(self) -> Region:
        """A new copy each time: a target may edit it, and the host needs the original."""
        module = copy.deepcopy(self.module)
        placeholders = module.graph.find_nodes(op="placeholder")
        first_call = placeholders[-1].next if placeholders else None
        for position, (name, weight) in zip(self.frozen, self.weights.items(), strict=True):
            module.register_buffer(name, weight.detach())
            with module.graph.inserting_before(first_call):
                attribute = module.graph.get_attr(name)
            attribute.meta = placeholders[position].meta
            placeholders[position].replace_all_uses_with(attribute)
            module.graph.erase_node(placeholders[position])
        # A plain one, since no tracer can follow a module that generates its code when called.
        return Region(GraphModule(module, module.graph), self.inputs)


@dataclass(frozen=True)
class Fault:
    """An engine failed to lower, failed to run, or gave results that are not PyTorch's."""

    stage: Literal["lower", "run", "compare"]
    detail: str
    cause: BaseException | None = None
    #: What the engine returned, if that was wrong.
    results: tuple[Any, ...] | None = None

    @staticmethod
    def raised(stage: Literal["lower", "run"], error: Exception) -> "Fault":
        message = " ".join(str(error).split())
        if len(message) > _LONGEST_MESSAGE:
            half = _LONGEST_MESSAGE // 2
            message = f"{message[:half]} [...] {message[-half:]}"
        return Fault(stage, f"{type(error).__name__}: {message.rstrip('.')}", error)

    def __str__(self) -> str:
        return self.detail if self.stage == "compare" else f"failed to {self.stage} ({self.detail})"


@dataclass(frozen=True)
class Engine:
    """What `spec.target` made of a region."""

    spec: Spec
    function: Callable[..., Results]
    #: For an engine from a saved file, what its target stored there.
    restored_from: object = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def notes(self) -> dict[str, Any]:
        """Facts for the report, such as whether the cache had the engine."""
        return self.function.notes if isinstance(self.function, Lowered) else {}

    @property
    def copies_weights(self) -> bool:
        """Whether it holds enough weights of its own to be worth freeing."""
        return isinstance(self.function, Lowered) and self.function.copies_weights

    @property
    def padding(self) -> Padding | None:
        return self.function.padding if isinstance(self.function, Lowered) else None

    @property
    def is_cached(self) -> bool:
        """Whether it can be stored as a reference to the cache."""
        is_new = isinstance(self.function, Lowered) and self.function.read_cached is not None
        return is_new or self.restored_from is not None

    def run(self, inputs: Sequence[Any]) -> Results | Declined | Fault:
        try:
            return self.function(*inputs)
        except Declined as declined:
            # A new one, since the original's traceback holds the call's tensors.
            return (Unsuited if isinstance(declined, Unsuited) else Declined)(str(declined))
        except Exception as error:
            return Fault.raised("run", error)


def for_target(region: Region, target: Target) -> Region:
    """A region's weights are the model's own memory, so a target that may edit them gets copies."""
    if not target.abilities.borrows_weights:
        for name, buffer in list(region.module.named_buffers(recurse=False)):
            region.module.register_buffer(name, buffer.clone())
    return region


def _for_spec(region: Region, spec: Spec) -> Region:
    """The region for the spec's target, with the sizes that the spec fixes."""
    if spec.sizes or spec.is_single:
        _fix_sizes(region.module, spec)
    return dataclasses.replace(for_target(region, spec.target), spec=spec)


def _fix_sizes(module: GraphModule, spec: Spec) -> None:
    changing = ChangingSizes(module.graph)
    if spec.sizes:
        known = dict(zip(changing.places, spec.sizes, strict=True))
    else:
        known = dict.fromkeys(changing.batches, 1)
    change_values(module.graph, functools.partial(with_sizes, known=known))


def build(region: Region, spec: Spec) -> Engine | Fault:
    try:
        region = _for_spec(region, spec)
        with lowering():
            engine = Engine(spec, spec.target.lower(region))
    except Exception as error:
        return Fault.raised("lower", error)
    if (padding := engine.padding) is None:
        return engine
    return dataclasses.replace(engine, spec=dataclasses.replace(spec, packed=padding.is_packed))
