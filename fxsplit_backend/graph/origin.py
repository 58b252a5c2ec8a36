"""Where a node came from: its source line, its modules and the torch function that made it."""

import ast
import functools
import inspect
import itertools
import operator
import os
import re
import textwrap
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend import _torch

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in .*(?:\n {4}(.*))?', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
#: `accelerate` enters a module through a function of ours.
_NOT_THE_USERS = (_TORCH, f"{_OURS}serving{os.sep}")
_DYNAMO = f"{_TORCH}_dynamo{os.sep}"
_NEIGHBOURS = 32
#: Installed packages, and the code that comes with a checkpoint on the Hugging Face hub.
_LIBRARY = re.compile(r".*[/\\](?:(?:site|dist)-packages[/\\](\w+)|(transformers_modules)[/\\])")


def library_of(file: str) -> str | None:
    """The package that a file belongs to, unless it is the user's to edit."""
    for folder, name in ((_TORCH, "torch"), (_OURS, "fxsplit")):
        if file.startswith(folder):
            return name
    found = _LIBRARY.match(file)
    return found and (found[1] or found[2])


@dataclass(frozen=True)
class Source:
    file: str
    line: int
    code: str

    @property
    def is_torchs(self) -> bool:
        return self.file.startswith(_NOT_THE_USERS)

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def source_of(node: Node) -> Source | None:
    """The innermost line that is not torch's own, or the innermost of all if there is none.

    Dynamo records no line inside torch's layers, so in a bare `nn.Sequential` it is the line of the
    layer's `forward`. A node that AOTAutograd added has the line of the nearest one that has any.
    """
    added = isinstance(node.target, _torch.OpOverload) or node.target is operator.getitem
    nearby, seen = [node], {node}
    for candidate in itertools.islice(nearby, _NEIGHBOURS if added else 1):
        if source := _own_source(candidate):
            return source
        around = itertools.chain(candidate.all_input_nodes, candidate.users)
        fresh = [n for n in itertools.islice(around, _NEIGHBOURS) if n not in seen]
        seen.update(fresh)
        nearby += fresh
    return None


def _own_source(node: Node) -> Source | None:
    source = _parse(node.meta.get("stack_trace") or "")
    if source is None or source.file.startswith((_DYNAMO, _NOT_THE_USERS[1])):
        kinds = [kind for _, kind in modules_of(node) if isinstance(kind, type)]
        return (_forward_of(kinds[-1]) if kinds else None) or source
    return source


@functools.lru_cache(maxsize=256)
def _forward_of(kind: type) -> Source | None:
    """The statement of a module's `forward` if it has just one, else the line that defines it."""
    try:
        forward = inspect.unwrap(kind.forward)  # type: ignore[attr-defined]
        lines, first = inspect.getsourcelines(forward)
        function: Any = ast.parse(textwrap.dedent("".join(lines))).body[0]
        body = function.body[ast.get_docstring(function) is not None :]
    except (AttributeError, OSError, SyntaxError, TypeError):  # It has no source to read.
        return None
    line = (body[0] if len(body) == 1 else function).lineno - 1
    return Source(forward.__code__.co_filename, first + line, lines[line].strip())


@functools.lru_cache(maxsize=4096)
def _parse(stack_trace: str) -> Source | None:
    frames = [Source(f, int(line), code.strip()) for f, line, code in _FRAME.findall(stack_trace)]
    users = [frame for frame in frames if not frame.file.startswith(_NOT_THE_USERS)]
    return (users or frames)[-1] if frames else None


def modules_of(node: Node) -> list[tuple[str, type | str]]:
    """Path and class of each module that the node ran inside, outermost first."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return list(stack.values())


def module_path(node: Node) -> str | None:
    modules = modules_of(node)
    if modules:
        return modules[-1][0] or None
    return str(node.target) if node.op == "call_module" else None


def source_function(node: Node) -> str | None:
    """As in "linear", for the `t` and `addmm` nodes that a call of `linear` was traced into."""
    stack = node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack")
    if not stack:
        return None
    name, function = stack[-1]
    if isinstance(function, type):  # Inside torch's layers, only the name tells the function.
        return re.sub(r"_\d+$", "", name)
    return function if isinstance(function, str) else getattr(function, "__name__", None)
