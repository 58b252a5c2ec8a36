"""The settings of a profiler session, given in code or in the environment."""

import functools
import os
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fxsplit_backend.errors import nearest, warn

#: The value of a field that was not given: its variable's if that is set, else its default.
_UNSET: Any = object()


@dataclass(frozen=True, eq=False)
class ProfilerSettings:
    """The fields of a `ProfilerConfig`. One that is not given is read from FXSPLIT_<FIELD>."""

    profiler: Literal["torch", "cuda"] | None = _UNSET
    torch_profiler_dir: str = _UNSET
    torch_profiler_with_stack: bool = _UNSET
    torch_profiler_with_flops: bool = _UNSET
    torch_profiler_use_gzip: bool = _UNSET
    torch_profiler_dump_cuda_time_total: bool = _UNSET
    torch_profiler_record_shapes: bool = _UNSET
    torch_profiler_with_memory: bool = _UNSET
    ignore_frontend: bool = _UNSET
    delay_iterations: int = _UNSET
    max_iterations: int = _UNSET

    def __post_init__(self) -> None:
        given = {name for name in _FIELDS if getattr(self, name) is not _UNSET}
        for name, (parse, default) in _FIELDS.items():
            origin, value = name, getattr(self, name)
            if name not in given:
                origin = _variable(name)
                value = os.environ.get(origin, "").strip() or default
            try:
                object.__setattr__(self, name, parse(value))
            except ValueError as error:
                raise ValueError(f"{origin}: {error}, got {value!r}") from None
        self._check_folder(given)
        limited = self.delay_iterations or self.max_iterations
        if self.profiler == "torch" and limited and not self.ignore_frontend:
            warn(
                "With delay_iterations or max_iterations, and ignore_frontend False, the trace "
                "holds all that the program does between the model's calls, which can be a high "
                "overhead. Set ignore_frontend=True to keep only the compiled graphs."
            )

    def __eq__(self, other: object) -> bool:
        """Also to a `ProfilerConfig`, so that it and the option's dict mean one session."""
        return isinstance(other, ProfilerSettings) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def _check_folder(self, given: set[str]) -> None:
        folder = "torch_profiler_dir"
        if self.profiler == "torch" and not self.torch_profiler_dir:
            raise ValueError(f"{folder} (or {_variable(folder)}) must be set for profiler 'torch'")
        if self.profiler != "torch" and self.torch_profiler_dir:
            if folder in given:
                raise ValueError(f"{folder} is only applicable when profiler is 'torch'")
            if "profiler" not in given:
                raise ValueError(f"{_variable(folder)} needs {_variable('profiler')}=torch")
            object.__setattr__(self, folder, "")  # It belongs to the profiler that was overruled.


def parse_profiler(value: Any) -> ProfilerSettings | None:
    """The `profiler` option. Raises ValueError for a bad one."""
    if isinstance(value, ProfilerSettings | None):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a ProfilerConfig or a dict of its fields, got {value!r}")
    for key, item in value.items():
        if key not in _FIELDS:
            hint = nearest(str(key), _FIELDS) or f" The fields are: {', '.join(_FIELDS)}."
            raise ValueError(f"ProfilerConfig has no field {key!r}.{hint}")
        if not isinstance(item, Hashable):
            raise ValueError(f"{key}: expected a single value, got {item!r}")
    surroundings = os.getcwd(), *(os.environ.get(_variable(name)) for name in _FIELDS)
    return _built_once(surroundings, **value)


def from_environment() -> ProfilerSettings | None:
    is_set = any(_variable(name) in os.environ for name in _FIELDS)
    return parse_profiler({}) if is_set else None


@functools.lru_cache(maxsize=1, typed=True)
def _built_once(surroundings: Hashable, **fields: Any) -> ProfilerSettings:
    """Options are parsed for each graph of a model, which should not repeat the warning."""
    return ProfilerSettings(**fields)


def _variable(field: str) -> str:
    return f"FXSPLIT_{field.upper()}"


def _kind(value: Any) -> str | None:
    kind = str(value).lower()
    if kind not in ("torch", "cuda", "none"):
        raise ValueError("expected 'torch', 'cuda' or None")
    return None if kind == "none" else kind


def _folder(value: Any) -> str:
    if not isinstance(value, str | os.PathLike | None):
        raise ValueError("expected a path or a URI")
    path = os.fsdecode(value or "")
    is_uri = re.match(r"[A-Za-z][\w+.:-]+://", path)  # One letter would be a Windows drive.
    return path if is_uri or not path else os.path.abspath(os.path.expanduser(path))


def _flag(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "0", "false"):
        raise ValueError("expected 1, true, 0 or false")
    return word in ("1", "true")


def _count(value: Any) -> int:
    if not str(value).isdecimal():
        raise ValueError("expected a whole number, never negative")
    return int(value)


_FIELDS: dict[str, tuple[Callable[[Any], Any], Any]] = {
    "profiler": (_kind, None),
    "torch_profiler_dir": (_folder, ""),
    "torch_profiler_with_stack": (_flag, True),
    "torch_profiler_with_flops": (_flag, False),
    "torch_profiler_use_gzip": (_flag, True),
    "torch_profiler_dump_cuda_time_total": (_flag, True),
    "torch_profiler_record_shapes": (_flag, False),
    "torch_profiler_with_memory": (_flag, False),
    "ignore_frontend": (_flag, False),
    "delay_iterations": (_count, 0),
    "max_iterations": (_count, 0),
}
