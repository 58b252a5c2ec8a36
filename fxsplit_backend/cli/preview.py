"""`fxsplit preview`: what would run where, and why."""

import argparse
from typing import Any

import torch

from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.cli.models import add_model_arguments, load_model
from fxsplit_backend.cli.options import add_option_arguments, options_from
from fxsplit_backend.cli.output import add_output_arguments, show
from fxsplit_backend.preview import preview


def add_parser(subparsers: Any) -> None:
    summary = "show what would run where, and why, without compiling it"
    parser = subparsers.add_parser("preview", help=summary, description=summary)
    add_model_arguments(parser)
    parser.add_argument("--dynamic", action="store_const", const=True, help="keep sizes symbolic")
    parser.add_argument("--trial", action="store_true", help="lower, run and check each acc piece")
    add_option_arguments(parser)
    add_output_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    options = options_from(arguments)
    model, args, kwargs = load_model(arguments)
    settings = {key: getattr(arguments, key) for key in ("dynamic", "bandwidth", "trial")}
    with torch.no_grad(), blamed_on(f"cannot preview {arguments.model}"):
        report = preview(model, args, kwargs, options, **settings)
    show(report, arguments)
