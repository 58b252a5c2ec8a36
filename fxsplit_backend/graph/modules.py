"""Matches the modules around a node against the entries of `exclude_modules`."""

import fnmatch
from collections.abc import Collection

import torch
from torch.fx import Node

from fxsplit_backend.errors import about, nearest, warn
from fxsplit_backend.graph.origin import modules_of

Modules = dict[str, torch.nn.Module]


def modules_around(node: Node, modules: Modules) -> list[tuple[str, type | str]]:
    """Path and class of the modules that a node ran inside, and of the one that it calls."""
    if node.op != "call_module":
        return modules_of(node)
    return [*modules_of(node), (str(node.target), type(modules[str(node.target)]))]


def module_matches(pattern: str | type, path: str, kind: type | str) -> bool:
    """Whether one entry of `exclude_modules` covers a module. An exported graph names classes."""
    if isinstance(pattern, str):
        return bool(path) and any(fnmatch.fnmatchcase(path, p) for p in (pattern, f"{pattern}.*"))
    if isinstance(kind, str):
        return kind == f"{pattern.__module__}.{pattern.__qualname__}"
    return issubclass(kind, pattern)


def pattern_name(pattern: str | type) -> str:
    return repr(pattern) if isinstance(pattern, str) else pattern.__name__


def warn_of_unmatched(
    pattern: str | type, known: Collection[tuple[str, type | str]], model: str | None = None
) -> None:
    hint = nearest(pattern, [path for path, _ in known]) if isinstance(pattern, str) else ""
    warn(about(model, f"exclude_modules: {pattern_name(pattern)} matches no module.{hint}"))
