"""The user's options as JSON, which every later release reads."""

import ast
import os
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.options.profiler import ProfilerSettings
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import constructor_of


class _NoJson(Exception):
    pass


def dump_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """An option that JSON cannot hold is listed as "missing"."""
    kept, missing = {}, []
    for key, value in given.items():
        try:
            kept[key] = _to_json(value)
        except _NoJson:
            missing.append(key)
    return {"kept": kept, "missing": missing}


def load_options(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` goes over what was stored. Raises ValueError if it lacks one that is missing."""
    if lacking := [key for key in stored["missing"] if key not in given]:
        raise ValueError(
            f"it could not keep the option {lacking[0]!r}, so pass that to load in `options`"
        )
    return {key: _from_json(v) for key, v in stored["kept"].items() if key not in given} | {**given}


def _to_json(value: Any) -> Any:
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_to_json, value))
    if isinstance(value, Mapping | ProfilerSettings):
        items = value if isinstance(value, Mapping) else vars(value)
        return {"dict": {str(key): _to_json(item) for key, item in items.items()}}
    if isinstance(value, Target) and (made := constructor_of(value)):
        return {"target": f"{made['module']}:{made['name']}", "with": repr(made["settings"])}
    if isinstance(value, type) and _is_importable(value):
        return {"class": f"{value.__module__}:{value.__qualname__}"}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, torch.dtype):
        return str(value)
    if name := _torch.operator_name(value):
        return name
    raise _NoJson


def _is_importable(kind: type) -> bool:
    return kind.__module__ != "__main__" and "<" not in kind.__qualname__


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_json, value))
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {key: _from_json(item) for key, item in value["dict"].items()}
    if "class" in value:
        return pkgutil.resolve_name(value["class"])
    return pkgutil.resolve_name(value["target"])(**ast.literal_eval(value["with"]))
