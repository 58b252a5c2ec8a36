"""Splits any FX graph into plain submodules, without Dynamo and without lowering them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxsplit_backend._torch import fx
from fxsplit_backend.errors import warn
from fxsplit_backend.graph.modules import module_matches, modules_around, warn_of_unmatched
from fxsplit_backend.graph.sizes import through_sizes
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Plan, Refusal, make_plan
from fxsplit_backend.plan.cut import cut
from fxsplit_backend.plan.order import EFFECTS
from fxsplit_backend.split.dry_run import Copier, DryRun, without_side_effects
from fxsplit_backend.split.observe import Meta, observe
from fxsplit_backend.targets.eager import Eager

#: Options that ask for something to be written while lowered pieces run.
_FOR_THE_BACKEND = ("report", "profiler", "repro_dir")
#: Options that choose among lowerings.
_FOR_LOWERING = ("autotune", "precision")


@dataclass(frozen=True)
class SplitResult:
    """Like torch's `SplitResult`, it unpacks into its first three fields."""

    split_module: GraphModule
    #: For each piece's name, the arguments that it gets when the module runs on `inputs`.
    submodule_inputs: dict[str, tuple[Any, ...]]
    non_acc_submodule_prefix: str
    #: For each call's name, its piece. A size that several pieces recompute has the first.
    node_submodule_map: dict[str, str]
    #: Why each node of a host piece is there.
    refusals: tuple[Refusal, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.split_module, self.submodule_inputs, self.non_acc_submodule_prefix))


def split(
    graph_module: GraphModule | ExportedProgram,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    return_tuple: bool = False,
    extend: str | None = None,
) -> SplitResult:
    """Split a traced or exported graph into `_run_on_acc_N` and `_run_on_cpu_N` submodules.

    `inputs` and `kwargs` are an example call. With `return_tuple`, a piece with one result also
    returns a tuple. `extend` names an acc piece to grow backwards over its supported producers.
    The graph, its state, the inputs and the random state are left as they were.
    """
    module = _graph_module(graph_module)
    if not isinstance(inputs, tuple | list):
        kind = type(inputs).__name__
        raise TypeError(f"split takes a tuple or list of inputs, such as (x,), not a {kind}")
    settings = parse_options(options)
    _check_options(module, settings)
    targets = (Eager(),) if settings.targets == "auto" else settings.targets

    values = fx.bind_placeholders(module.graph, inputs, kwargs or {})
    metas = observe(module, values)
    with _annotated(metas):
        plan = make_plan(module, targets, settings, lowered=False, extend=extend)
    with _annotated({node: _shapes_only(meta) for node, meta in metas.items()}):
        root = cut(plan, return_tuple=return_tuple)
    mutates = any(meta[EFFECTS].writes for meta in metas.values() if EFFECTS in meta)
    return SplitResult(
        split_module=root,
        submodule_inputs=_submodule_inputs(root, values, mutates),
        non_acc_submodule_prefix=settings.non_acc_submodule_name,
        node_submodule_map=_piece_of_each_node(plan),
        refusals=plan.refusals,
    )


def _graph_module(given: Any) -> GraphModule:
    module = given.module() if isinstance(given, ExportedProgram) else given
    if not isinstance(module, GraphModule):
        raise TypeError(
            f"split takes a GraphModule or an ExportedProgram, not a {type(given).__name__}: "
            "trace it with torch.fx.symbolic_trace or torch.export.export first"
        )
    return module


def _check_options(module: GraphModule, options: Options) -> None:
    for key in _FOR_THE_BACKEND:
        if getattr(options, key) is not None:
            warn(f"split runs no engine, so it writes nothing for the option {key!r}.")
    for key in _FOR_LOWERING:
        if getattr(options, key):
            warn(f"split runs no engine, so the option {key!r} has no effect.")
    if not options.exclude_modules:
        return
    modules = dict(module.named_modules(remove_duplicate=False))
    known = {around for node in module.graph.nodes for around in modules_around(node, modules)}
    for pattern in options.exclude_modules:
        if not any(module_matches(pattern, *around) for around in known):
            warn_of_unmatched(pattern, known)


@contextlib.contextmanager
def _annotated(metas: Mapping[Node, Meta]) -> Iterator[None]:
    """Lends `metas` to the caller's own nodes: an `operator_support` may know them by identity."""
    own = {node: node.meta for node in metas}
    try:
        for node, meta in metas.items():
            node.meta = {**node.meta, **meta}
        yield
    finally:
        for node, meta in own.items():
            node.meta = meta


def _shapes_only(meta: Meta) -> Meta:
    """What the pieces keep. An exported graph's own values stay, since they may be symbolic."""
    return {key: meta[key] for key in ("type", "tensor_meta") if key in meta}


def _piece_of_each_node(plan: Plan) -> dict[str, str]:
    found: dict[str, str] = {}
    for piece in plan.pieces:
        for node in piece.nodes:
            for size in through_sizes(node, plan.sizes):
                if size in plan.sizes and size.op != "placeholder":
                    found.setdefault(size.name, piece.name)
            found[node.name] = piece.name
    return found


def _submodule_inputs(
    root: GraphModule, values: Sequence[Any], mutates: bool
) -> dict[str, tuple[Any, ...]]:
    found: dict[str, tuple[Any, ...]] = {}

    class Recorder(DryRun):
        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            found[target] = Copier()(tuple(args)) if mutates else tuple(args)
            return self.fetch_attr(target).forward(*args)

    with without_side_effects():
        recorder = Recorder(root, Copier())
        recorder.perform([recorder.copier(value) for value in values])
    return found
