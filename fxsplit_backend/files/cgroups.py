"""Reads the CPU quota that Linux's control groups give this process, as in a container."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
#: By the type of the file system, the files that give the quota and then its period.
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def cpu_quota() -> float | None:
    """The tightest quota of the process's group and those above it, in CPUs. None if unlimited."""
    quotas = (_quota_in(folder, kind) for folder, kind in _folders())
    return min(filter(None, quotas), default=None)


def _folders() -> Iterator[tuple[Path, str]]:
    """The folders of those groups, as far up as they are mounted, each with its type."""
    groups = {}
    for controllers, group in re.findall(r"^\d+:([^:\n]*):(.*)$", _read(_PROCESS / "cgroup"), re.M):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    mounts = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) "
    for root, mount, kind in re.findall(mounts, _read(_PROCESS / "mountinfo"), re.M):
        if kind in groups and groups[kind].is_relative_to(root := _unescaped(root)):
            below = groups[kind].relative_to(root)
            if ".." not in below.parts:  # Otherwise the process is outside what is mounted.
                yield from ((Path(_unescaped(mount), p), kind) for p in (below, *below.parents))


def _quota_in(folder: Path, kind: str) -> float | None:
    """An unlimited group has "max" or -1 for its quota, or no such file."""
    text = " ".join(_read(folder / name).strip() for name in _QUOTA_FILES[kind])
    found = re.fullmatch(r"(\d+) ([1-9]\d*)", text)
    return int(found[1]) / int(found[2]) if found else None


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _unescaped(path: str) -> str:
    """The table of mounts writes a space or a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)
