"""Writes a script, with saved inputs, that shows an engine's fault without the model."""

import ast
import inspect
import itertools
import re
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.graph.values import SYMBOLIC, is_custom, op_name, tensors_of, value_of
from fxsplit_backend.plan import Refusal
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import constructor_of
from fxsplit_backend.verify.compare import tolerance_of
from fxsplit_backend.verify.culprit import Failure
from fxsplit_backend.verify.measures import relative_error, same_number, signature
from fxsplit_backend.verify.side_by_side import generators_of, side_by_side
from fxsplit_backend.verify.uninitialised import arbitrary_elements, fillings, is_scratch

_FORMAT = 1


def write_repro(folder: Path, target: Target, refusal: Refusal, failure: Failure) -> Path:
    """Returns the script's path. Its data is beside it, and neither replaces an earlier file."""
    import jinja2

    module = failure.example.module
    for node in filter(is_custom, module.graph.nodes):
        raise NotImplementedError(f"a script could not define {op_name(node)}")
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    results: Any = module.graph.output_node().args[0]
    with RandomState(generators_of(module)):
        runs = side_by_side(module, failure.example.args, fillings(module))
        ignored = [
            position
            for position, want, filled in runs
            if is_scratch(results[position]) or arbitrary_elements(want, filled) is not None
        ]
    template = resources.files(__package__).joinpath("repro.py.jinja").read_text("utf-8")
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["repr"] = repr  # Whatever comes from outside is a literal, never code.
    source = environment.from_string(template).render(
        format=_FORMAT,
        finding=f"{refusal.op} on {target.name} {failure.fault}",
        versions=f"torch {torch.__version__}; {target.describe() or target.name}",
        arguments=", ".join(names),
        body=_body(module),
        frozen=[names[position] for position in failure.example.frozen],
        measure=[inspect.getsource(f) for f in (relative_error, same_number, signature)],
        tolerance=tolerance_of(module),
        ignored=sorted(ignored),
        tracing_mode="symbolic" if _is_dynamic(module) else "fake",
        engine=constructor_of(target),
    )
    constants = {
        n.target: getattr(module, n.target) for n in module.graph.find_nodes(op="get_attr")
    }
    data = {
        "format": _FORMAT,
        "inputs": dict(zip(names, failure.example.args, strict=True)),
        "constants": constants,
        "engine_results": failure.fault.results,
    }
    script = _reserve(folder, f"repro_{target.name}_{refusal.op}")
    with script.with_suffix(".pt").open("wb") as file:
        torch.save(_torch.tree_map(_portable, data), file)
    script.write_text(source, encoding="utf-8")
    return script


def _body(module: GraphModule) -> list[str]:
    """FX's own code, without the statements that free each value."""
    function = next(n for n in ast.parse(module.code).body if isinstance(n, ast.FunctionDef))
    lines = [ast.unparse(statement) for statement in function.body]
    return [line for line in lines if not re.fullmatch(r"(\w+ = )+None", line)]


def _is_dynamic(module: GraphModule) -> bool:
    inputs = module.graph.find_nodes(op="placeholder")
    sizes = [size for node in inputs for tensor in tensors_of(node) for size in tensor.shape]
    return any(isinstance(value, SYMBOLIC) for value in (*sizes, *map(value_of, inputs)))


def _portable(value: Any) -> Any:
    """A view is saved with all its storage, so copy those whose strides a copy keeps."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int | float | complex | None) else repr(value)
    tensor = value.detach()
    is_sliced = tensor.layout == torch.strided and not _torch.is_dense(tensor)
    return tensor if is_sliced else tensor.clone()


def _reserve(folder: Path, stem: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"\W", "_", stem)
    for number in itertools.count(1):
        path = folder / f"{stem}_{number}.py"
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return path
