"""The operator and module samples that ship in torch, and AOTAutograd without Dynamo."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from functorch.compile import aot_function, min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fxsplit_backend._torch.random import RandomState
from fxsplit_backend._torch.recurrent import replace_stand_ins, traced_whole
from fxsplit_backend._torch.symbolic import expression, hint

#: A few operators have thousands of samples, which take long to make.
_MOST_SAMPLES = 300


@dataclass(frozen=True)
class Sample:
    """`function(*tensors)` returns a list of tensors. The last `weights` are a module's state."""

    function: Callable[..., list[torch.Tensor]]
    tensors: tuple[torch.Tensor, ...]
    weights: int
    description: str


def sample_of(function: Callable[..., Any], *arguments: Any, weights: int = 0) -> Sample:
    """The tensors anywhere in `arguments` become the sample's own."""
    leaves, structure = tree_flatten(arguments)
    tensors = tuple(leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor))

    def rebuilt(given: Iterable[Any]) -> Any:
        fresh = iter(given)
        filled = [next(fresh) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return tree_unflatten(filled, structure)

    def call(*given: torch.Tensor) -> list[torch.Tensor]:
        return [r for r in tree_leaves(function(*rebuilt(given))) if isinstance(r, torch.Tensor)]

    shapes = rebuilt(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors)
    return Sample(call, tensors, weights, repr(shapes).replace("'", ""))


@functools.cache
def _databases() -> tuple[dict[str, Any], dict[str, Any]]:
    with _importing_torchs_tests():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    return {op.full_name: op for op in op_db}, {module.name: module for module in module_db}


def operator_names(dtype: torch.dtype) -> list[str]:
    """The entries of `op_db` that run on the CPU at this dtype."""
    return [name for name, op in _databases()[0].items() if dtype in op.supported_dtypes("cpu")]


def module_names() -> list[str]:
    return list(_databases()[1])


def operator_samples(name: str, dtype: torch.dtype) -> list[Sample]:
    op = _databases()[0][name]
    # `op.sample_inputs` gives the same, but inspects the stack for each.
    inputs = itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), _MOST_SAMPLES)

    def call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return op.op(*args, **kwargs)

    return [sample_of(call, (given.input, *given.args), given.kwargs) for given in inputs]


def module_samples(name: str) -> list[Callable[[], Sample]]:
    """In float32 and in `eval()`. A module is built only for the samples that are used."""
    info = _databases()[1][name]
    inputs = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=False
    )

    def build(made: Any, called: Any) -> Sample:
        module = info.module_cls(*made.args, **made.kwargs).eval()
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            module(*called.args, **called.kwargs)
        state = dict(module.named_parameters()) | dict(module.named_buffers())

        def call(args: tuple[Any, ...], kwargs: Any, _settings: str, weights: Any) -> Any:
            return torch.func.functional_call(module, weights, args, kwargs)

        given = tuple(called.args), called.kwargs, module.extra_repr(), state
        return sample_of(call, *given, weights=len(state))

    return [
        functools.partial(build, given.constructor_input, given.forward_input)
        for given in inputs
        if given.forward_input is not None
    ]


def through_aot(
    function: Callable[..., Any], compiler: Callable[[GraphModule, str], Any], *, symbolic: bool
) -> Callable[..., Any]:
    """As `through_aot_autograd`, for a plain function. It traces on the first call alone."""

    def for_kind(kind: str) -> Callable[..., Any]:
        def compile_aten(graph: GraphModule, _inputs: Any) -> Any:
            replace_stand_ins(graph)
            return compiler(graph, kind)

        return compile_aten

    return aot_function(
        traced_whole()(function),
        for_kind("forward"),
        for_kind("backward"),
        min_cut_rematerialization_partition,
        inference_compiler=for_kind("inference"),
        dynamic=symbolic,
    )


def other_shapes(traced: Sequence[torch.Tensor]) -> list[list[int]] | None:
    """Larger shapes for the traced inputs of a graph, within its guards; None if there are none."""
    sizes: Any = [
        size for tensor in traced for size in tensor.shape if isinstance(size, torch.SymInt)
    ]
    if not sizes:
        return None
    env = sizes[0].node.shape_env
    hints = {s: hint(size) for size in sizes if getattr(s := expression(size), "is_Symbol", False)}
    guards = [env.replace(guard.expr) for guard in env.guards]
    chosen = dict(hints)
    for symbol, size in hints.items():
        for larger in (size + 1, size * 2):
            trial = {**env.backed_var_to_val, **chosen, symbol: larger}
            if all(guard.subs(trial) == True for guard in guards):  # noqa: E712
                chosen[symbol] = larger
                break
    if chosen == hints:
        return None
    known = {**env.backed_var_to_val, **chosen}
    terms = [list(map(expression, tensor.shape)) for tensor in traced]
    return [[n if isinstance(n, int) else int(n.subs(known)) for n in shape] for shape in terms]


@contextlib.contextmanager
def _importing_torchs_tests() -> Iterator[None]:
    """That import seeds torch's generator, and forbids setting the flags of `torch.backends`."""
    flag, settings = "__allow_nonbracketed_mutation_flag", torch.backends.flags_frozen.__globals__
    allowed = settings[flag]
    with RandomState.of_all_devices():
        yield
    settings[flag] = allowed
