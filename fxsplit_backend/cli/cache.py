"""`fxsplit cache`: where the cache is and how large, and a way to empty it."""

import argparse
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fxsplit_backend.files.cache import Cache, default_folder


def add_parser(subparsers: Any) -> None:
    summary = "show or clear the cache of compiled pieces and tuning results"
    parser = subparsers.add_parser("cache", help=summary, description=summary)
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument(
        "--cache-dir",
        "--cache_dir",
        type=Path,
        default=default_folder(),
        help="default: %(default)s",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    cache = Cache(arguments.cache_dir.expanduser())
    entries = dict(cache.entries())
    if arguments.action == "show":
        print(f"{cache.folder}: holds {_counted(entries.values())}")
        return
    cache.clear()
    left = [entries.pop(path) for path in list(entries) if path.exists()]
    print(f"{cache.folder}: removed {_counted(entries.values())}")
    if left:
        raise PermissionError(f"{_counted(left)}, are in use or may not be deleted")


def _counted(entries: Collection[os.stat_result]) -> str:
    return f"{len(entries)} entries, {sum(entry.st_size for entry in entries) / 1e6:.1f} MB"
