"""`fxsplit build`: accelerate a model, warm it up and save it, as a Dockerfile would."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch

from fxsplit_backend.cli import hugging_face, typical_calls
from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.cli.inputs import InputSpec
from fxsplit_backend.cli.models import add_model_arguments, is_hugging_face, with_inputs
from fxsplit_backend.cli.options import add_option_arguments, options_from
from fxsplit_backend.option_parser import MODES
from fxsplit_backend.report import record
from fxsplit_backend.serving import accelerate, save, warm_up


def add_parser(subparsers: Any) -> None:
    summary = "compile a model into a file that fxsplit_backend.load starts from"
    parser = subparsers.add_parser("build", help=summary, description=summary)
    add_model_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write"
    )
    parser.add_argument(
        "--class",
        dest="kind",
        metavar="NAME",
        help="what your service loads a Hugging Face model as, such as CrossEncoder or AutoModel",
    )
    parser.add_argument(
        "--dynamic",
        action=argparse.BooleanOptionalAction,
        help="keep an image's height and width symbolic too; or keep no size symbolic",
    )
    parser.add_argument("--mode", choices=MODES, help="as torch.compile's")
    add_option_arguments(parser)
    parser.set_defaults(run=run)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    name, output, start = arguments.model, arguments.output.expanduser(), time.perf_counter()
    options = options_from(arguments)
    if arguments.device == "meta":
        raise ValueError("meta tensors compute nothing, so there is nothing to build")
    if output.is_dir():
        raise ValueError(f"{output} is a folder; -o takes the name of a file")
    if is_hugging_face(name):
        model = hugging_face.load_as_served(name, arguments.kind, arguments.device)
        calls = typical_calls.for_checkpoint(model, name, [*map(InputSpec.parse, arguments.inputs)])
    elif arguments.kind is not None:
        raise ValueError("--class is for Hugging Face models; a factory makes its own")
    else:
        calls = typical_calls.for_object(*(made := with_inputs(arguments)))
        model = made[0]
    with blamed_on(f"cannot compile {name}"), record() as report, warm_up():
        accelerate(model, options, mode=arguments.mode, dynamic=arguments.dynamic)
        for call in calls:
            call()
    save(model, output)
    graphs, seconds = len(report.to_dict()["graphs"]), time.perf_counter() - start
    megabytes = output.stat().st_size / 1e6
    print(f"Wrote {output}: {graphs} graph(s), {megabytes:,.0f} MB, {seconds:.0f} s.")
    print(f"Pass a {type(model).__name__} to fxsplit_backend.load(model, {str(output)!r}).")
