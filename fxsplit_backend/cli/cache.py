"""`fxsplit cache`: where the cache is and how large, and a way to empty it."""

import argparse
from pathlib import Path
from typing import Any

from fxsplit_backend.cache import Cache, default_folder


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
    sizes = [status.st_size for _, status in cache.entries()]
    if arguments.action == "clear":
        cache.clear()
    verb = "removed" if arguments.action == "clear" else "holds"
    print(f"{cache.folder}: {verb} {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB")
