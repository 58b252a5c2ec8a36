"""The backend's options as flags."""

import argparse
import json
from typing import Any

from fxsplit_backend.option_parser import parse_options

_LISTS = {
    "targets": "targets in order of preference (default: auto)",
    "exclude_ops": "operators to keep on the host, such as aten.gelu",
    "exclude_modules": "paths or globs of modules to keep on the host",
}
_NUMBERS = {
    "min_acc_module_size": "send an acc piece of fewer nodes to the host",
    "max_acc_splits": "keep at most this many acc pieces",
}
_SWITCHES = {
    "skip_fusion": "form no fusion groups",
    "allow_non_tensor": "let values other than tensors cross between acc and host",
    "move_non_tensor_nodes_on_boundary": "move a non-tensor value's producer to its user's piece",
    "require_full": "fail, with the refusals, if any node stays on the host",
}


def add_option_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fxsplit's options (with dashes or underscores)")
    for key, text in _LISTS.items():
        group.add_argument(_flag(key), action="extend", type=_names, metavar="A,B", help=text)
    for key, text in _NUMBERS.items():
        group.add_argument(_flag(key), type=int, metavar="N", help=text)
    for key, text in _SWITCHES.items():
        group.add_argument(_flag(key), action="store_const", const=True, help=text)
    group.add_argument(
        "--option",
        action="append",
        type=_pair,
        default=[],
        metavar="KEY=VALUE",
        help="any other option, with a JSON value or a word: verify=false, on_error=raise",
    )


def options_from(arguments: argparse.Namespace, **own: Any) -> dict[str, Any]:
    """Checked here, so that a misspelt option fails before a model is loaded.

    `own` are the values of flags that only one command has.
    """
    flags = {key: getattr(arguments, key) for key in (*_LISTS, *_NUMBERS, *_SWITCHES)} | own
    options = dict(arguments.option) | {k: value for k, value in flags.items() if value is not None}
    parse_options(options)
    return options


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    key = key.replace("-", "_")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except RecursionError:
        raise argparse.ArgumentTypeError(f"the value of {key} is nested too deeply") from None
    except ValueError:
        return key, value
