"""Where a node came from: its source line, its modules and the torch function that made it."""

import functools
import os
import re
from dataclasses import dataclass

import torch
from torch.fx import Node

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in .*(?:\n {4}(.*))?', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep


@dataclass(frozen=True)
class Source:
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def source_of(node: Node) -> Source | None:
    """The innermost line that is not torch's own, or the innermost of all if there is none."""
    return _parse(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _parse(stack_trace: str) -> Source | None:
    frames = [Source(f, int(line), code.strip()) for f, line, code in _FRAME.findall(stack_trace)]
    users = [frame for frame in frames if not frame.file.startswith(_TORCH)]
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
    function = stack[-1][1]
    return function if isinstance(function, str) else getattr(function, "__name__", None)
