"""`fxsplit targets`: the engines, their versions and devices, and how to get a missing one."""

import argparse
from typing import Any

from fxsplit_backend.cli.errors import one_line
from fxsplit_backend.targets.registry import target_named, target_names


def add_parser(subparsers: Any) -> None:
    summary = "list the engines, their versions and devices"
    subparsers.add_parser("targets", help=summary, description=summary).set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    names = target_names()
    width = max(map(len, names))
    for name in names:
        state, detail = _state(name)
        print(f"{name:{width}}  {state:9}  {detail}".rstrip())


def _state(name: str) -> tuple[str, str]:
    try:
        return "available", target_named(name).describe()
    except ImportError as error:
        return "missing", one_line(error)
    except Exception as error:  # One vendor's broken engine must not hide the others.
        return "broken", f"{type(error).__name__}: {one_line(error)}"
