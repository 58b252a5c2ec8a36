"""torch's own compiler as a target. It trains, and it runs on CUDA."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.recurrent import RECURRENT
from fxsplit_backend._torch.tracing import tracing
from fxsplit_backend.errors import Declined
from fxsplit_backend.graph.values import is_custom, op_name, tensors_of, why_opaque
from fxsplit_backend.target import Abilities, Region, Target
from fxsplit_backend.targets.inductor.bounds import guard_indices, unguarded_index

_MAX_COMPILES = 8
#: FlexAttention with no mask has one block, of any size.
_LARGEST_BLOCK = 1024

_AS_IN_EAGER = {
    # Inductor's own generator would give other numbers for the same seed.
    "fallback_random": True,
    # It would fold `x * 0` to zeros, and lose NaN.
    "joint_graph_constant_folding": False,
}


class Inductor(Target):
    """`config` holds settings of `torch._inductor.config`, such as `{"max_autotune": True}`."""

    name = "inductor"
    freezes_weights = False

    @property
    def abilities(self) -> Abilities:
        return replace(super().abilities, computes_on_host_device=True, builds_in_background=False)

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._config = {**_AS_IN_EAGER, **(config or {})}

    def describe(self) -> str:
        devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        return f"torch {torch.__version__}; devices: {', '.join(devices)}"

    def refusal(self, node: Node) -> str | None:
        return next(filter(None, (rule(node) for rule in _RULES)), None)

    def lower(self, region: Region) -> Callable[..., Any]:
        return _Compiled(region.module, region.example_inputs, self._config)


class InductorForFlexAttention(Inductor):
    """What `auto` puts behind OpenVINO, whose other refusals are not worth compiling C++ for."""

    def refusal(self, node: Node) -> str | None:
        if not is_flex_attention(node):
            return "here it is only for FlexAttention"
        mask: Any = node.args[4]
        if all(isinstance(size, int) and size > _LARGEST_BLOCK for size in mask[-3:-1]):
            return "without a block_mask, each of its threads would hold all the scores of a head"
        return None


def is_flex_attention(node: Node) -> bool:
    return op_name(node).startswith("higher_order.flex_attention")


class _Compiled:
    """Inductor's code holds only for the sizes and strides that it assumed, so it has versions."""

    def __init__(self, module: GraphModule, args: Sequence[Any], config: dict[str, Any]) -> None:
        self._module, self._config = module, config
        self._guarded = guard_indices(module)
        self._versions = [_torch.inductor_compile(module, args, config)]

    def __call__(self, *args: Any) -> Any:
        results = (self._find(args) or self._compile(args))(*args)
        if not self._guarded:
            return results
        if results[-1]:
            raise Declined("an index is out of range")
        return results[:-1]

    def _find(self, args: Sequence[Any]) -> Callable[..., Any] | None:
        for compiled, fits in self._versions:
            if fits(args):
                return compiled
        return None

    def _compile(self, args: Sequence[Any]) -> Callable[..., Any]:
        with tracing():
            if (meanwhile := self._find(args)) is not None:
                return meanwhile
            if len(self._versions) >= _MAX_COMPILES:
                raise Declined(f"Inductor has compiled it for {_MAX_COMPILES} other kinds of shape")
            self._versions.append(_torch.inductor_compile(self._module, args, self._config))
            return self._versions[-1][0]


def _opaque(node: Node) -> str | None:
    if is_custom(node) and not op_name(node).startswith(_COMPILED_HIGHER_ORDER):
        return why_opaque(node) or "Inductor cannot see inside it, and would only call it"
    return None


_COMPILED_HIGHER_ORDER = ("higher_order.flex_attention", "higher_order.triton_kernel")


def _data_dependent(node: Node) -> str | None:
    tags = getattr(node.target, "tags", ())
    if node.meta.get("unbacked_bindings") or torch.Tag.data_dependent_output in tags:
        return "its result or the result's shape has to be read from the data"
    return None


def _recurrent(node: Node) -> str | None:
    is_whole = node.target in RECURRENT.values()
    return "Inductor would unroll it, for one length at a time" if is_whole else None


def _no_data(node: Node) -> str | None:
    return "its tensors hold no data" if any(t.is_meta for t in tensors_of(node)) else None


def _integer_division(node: Node) -> str | None:
    """Inductor's C++ dies of SIGFPE on a zero divisor, where eager raises."""
    divides = op_name(node).startswith(_DIVISIONS) and _may_be_zero(node.args[1])
    if divides and any(t.is_cpu and not t.is_floating_point() for t in tensors_of(node)):
        return "Inductor would crash the process on an integer division by zero"
    return None


def _may_be_zero(divisor: Any) -> bool:
    return isinstance(divisor, Node) or divisor == 0


def _float_floor_division(node: Node) -> str | None:
    floors = node.kwargs.get("rounding_mode") == "floor" or op_name(node).startswith(_FLOORS)
    if floors and any(tensor.is_floating_point() for tensor in tensors_of(node)):
        return "Inductor rounds the quotient before it takes the floor, so 1 // 0.1 would be 10"
    return None


def _range_between_tensors(node: Node) -> str | None:
    spaced = op_name(node).startswith(("aten.linspace.", "aten.logspace."))
    if spaced and any(map(tensors_of, node.all_input_nodes)):
        return "PyTorch's kernel rejects ends that Inductor lets through, such as NaN for integers"
    return None


_FLOORS = ("aten.floor_divide.", "aten.remainder.")
_DIVISIONS = (*_FLOORS, "aten.div.", "aten.fmod.")

_RULES = (
    _opaque,
    _data_dependent,
    _recurrent,
    _no_data,
    _integer_division,
    _float_floor_division,
    _range_between_tensors,
    unguarded_index,
)
