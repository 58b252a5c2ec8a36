"""Checks the user's options dict, and makes `Options` of it."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx.passes.operator_support import OperatorSupportBase

from fxsplit_backend.errors import nearest
from fxsplit_backend.options import ACC_PREFIX, REPORT_SUFFIXES, Options
from fxsplit_backend.options.lists import items_of, operators_in
from fxsplit_backend.options.profiler import from_environment, parse_profiler
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import target_named


def parse_options(given: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    """Raises ValueError, naming the key, for an unknown key or a bad value."""
    if mode not in (None, *MODES):
        raise ValueError(
            f"fxsplit has no mode {mode!r}; it has {', '.join(MODES)}.{nearest(str(mode), MODES)}"
        )
    if not isinstance(given, Mapping | None):
        raise ValueError(f"fxsplit's options must be a dict, not {type(given).__name__}")
    keys = [key.name for key in dataclasses.fields(Options) if key.name != "mode"]
    values: dict[str, Any] = {"autotune": str(mode).startswith("max-autotune")}
    for key, value in (given or {}).items():
        if key not in keys:
            hint = nearest(str(key), keys) or f" The options are: {', '.join(keys)}."
            raise ValueError(f"fxsplit has no option {key!r}.{hint}")
        try:
            values[key] = _PARSERS.get(key, _flag)(value)
        except ValueError as error:
            raise ValueError(f"fxsplit option {key!r}: {error}") from None
    if "tolerance" in values and values.get("precision") is None:
        raise ValueError("fxsplit option 'tolerance' has no effect without 'precision'")
    if values.get("require_full") and values.get("on_miss") == "background":
        raise ValueError("fxsplit option 'require_full' forbids on_miss='background' to use eager")
    if values.get("precision") is not None:
        values.setdefault("tolerance", TOLERANCES[values["precision"]])
    if "profiler" not in values:
        values["profiler"] = from_environment()
    return Options(**values, mode=mode or "default")


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected True or False, got {value!r}")
    return value


def _whole_number(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ValueError(f"expected a whole number of {least} or more, got {value!r}")
        return value

    return parse


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value not in choices:
            listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
            raise ValueError(f"expected {listed}, got {value!r}.{nearest(str(value), choices)}")
        return str(value)

    return parse


def _targets(value: Any) -> tuple[Target, ...] | str:
    items = items_of(value)
    if items == ["auto"]:
        return "auto"
    if not items or isinstance(value, set | frozenset):
        raise ValueError(f"expected a list of targets in order of preference, got {value!r}")
    targets = tuple(target_named(item) if isinstance(item, str) else item for item in items)
    for target in targets:
        if isinstance(target, type) and issubclass(target, Target):
            raise ValueError(f"pass an instance, {target.__name__}(), not the class")
        if not isinstance(target, Target):
            raise ValueError(f"expected a target's name or a Target, got {target!r}")
        if not isinstance(getattr(target, "name", None), str):
            raise ValueError(f"{type(target).__name__} needs a string as its `name`")
    return targets


def _module(item: Any) -> str | type:
    if isinstance(item, str) or (isinstance(item, type) and issubclass(item, torch.nn.Module)):
        return item
    raise ValueError(f"expected a module's path, a glob or a class, got a {type(item).__name__}")


def _operator_support(value: Any) -> OperatorSupportBase | None:
    if not isinstance(value, OperatorSupportBase | None):
        raise ValueError(f"expected an instance of torch.fx's OperatorSupportBase, got {value!r}")
    return value


def _host_prefix(value: Any) -> str:
    if not isinstance(value, str) or not value.isidentifier() or value.startswith(ACC_PREFIX):
        raise ValueError(f"expected a Python identifier other than {ACC_PREFIX!r}, got {value!r}")
    return value


def _path(value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"expected a path, got {value!r}")
    return Path(value).expanduser().absolute()


def _report_path(value: Any) -> Path | None:
    path = _path(value)
    if path is not None and path.suffix.lower() not in REPORT_SUFFIXES:
        raise ValueError(f"{path.name!r} must end in one of {', '.join(REPORT_SUFFIXES)}")
    return path


def _precision(value: Any) -> str | None:
    name = str(value).removeprefix("torch.").lower()
    if name not in _PRECISIONS:
        hint = nearest(name, TOLERANCES)
        raise ValueError(f"expected 'bf16', 'f16', 'int8' or 'int4', got {value!r}.{hint}")
    return _PRECISIONS[name]


def _tolerance(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"expected a relative error above 0, such as 0.01, got {value!r}")
    return float(value)


_PRECISIONS = {
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("f16", "fp16", "float16"), "f16"),
    **dict.fromkeys(("int8", "qint8"), "int8"),
    "int4": "int4",
    **dict.fromkeys(("none", "f32", "fp32", "float32")),
}
#: The default `tolerance` of each precision, at which ordinary models gain.
TOLERANCES = {"bf16": 2e-2, "f16": 2e-2, "int8": 0.1, "int4": 0.3}
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

_PARSERS: dict[str, Callable[[Any], Any]] = {
    "targets": _targets,
    "exclude_ops": operators_in,
    "exclude_modules": lambda value: tuple(map(_module, items_of(value))),
    "operator_support": _operator_support,
    "min_acc_module_size": _whole_number(0),
    "max_acc_splits": _whole_number(-1),
    "non_acc_submodule_name": _host_prefix,
    "on_error": _one_of("fallback", "raise"),
    "on_miss": _one_of("compile", "background", "eager", "raise"),
    "precision": _precision,
    "tolerance": _tolerance,
    "cache_dir": _path,
    "cache_max_bytes": _whole_number(0),
    "repro_dir": _path,
    "profiler": parse_profiler,
    "report": _report_path,
}
