"""`fxsplit build`: accelerate a model, warm it up and save it, as a Dockerfile would."""

import argparse
import copy
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fxsplit_backend.cli import hugging_face, outcome
from fxsplit_backend.cli.callers import Caller, SampleCall, caller_for
from fxsplit_backend.cli.errors import blamed_on, one_line
from fxsplit_backend.cli.inputs import InputSpec
from fxsplit_backend.cli.models import add_model_arguments, is_hugging_face, twin_of, with_inputs
from fxsplit_backend.cli.options import add_option_arguments, options_from
from fxsplit_backend.cli.samples import Arguments, add_samples_argument, check_paths, read_samples
from fxsplit_backend.cli.timing import add_seconds_argument, check_seconds
from fxsplit_backend.cli.typical_calls import TypicalCalls, stand_ins, typical_calls
from fxsplit_backend.errors import warn
from fxsplit_backend.option_parser import MODES, TOLERANCES, parse_options
from fxsplit_backend.options import Options
from fxsplit_backend.progress import Wait, waiting
from fxsplit_backend.report import record, words
from fxsplit_backend.serving import accelerate, load, save, warm_up
from fxsplit_backend.serving.modules import models_in

#: A check would answer a call that is past the tolerance with eager's result, and hide its error.
_MEASURING = {"verify": False, "on_miss": "eager", "cache_dir": None}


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
    add_samples_argument(parser)
    parser.add_argument(
        "--precision", choices=TOLERANCES, help="lower to it, within --option tolerance=ERROR"
    )
    parser.add_argument(
        "--dynamic",
        action=argparse.BooleanOptionalAction,
        help="keep an image's height and width symbolic too; or keep no size symbolic",
    )
    parser.add_argument("--mode", choices=MODES, help="as torch.compile's")
    add_seconds_argument(parser, 2)
    add_option_arguments(parser)
    parser.set_defaults(run=run)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    name, output, start = arguments.model, arguments.output.expanduser(), time.perf_counter()
    given = options_from(arguments, precision=arguments.precision)
    options = parse_options(given)
    _check(arguments, output)
    caller, example = _load(arguments)
    model, kind = caller.model, type(caller.model).__name__
    hint = " If your service loads another class, name it with --class."
    hint *= is_hugging_face(name) and not arguments.kind
    print(f"Building {name} for {kind}.{hint}", flush=True)
    calls = _choose_calls(arguments, caller, example, options)

    if (eager := _eager_twin(model)) is not None:
        with waiting("trying the samples in eager", is_shown=options.progress) as wait:
            _try_in_eager(name, eager, [*calls.warming, *calls.tests], wait)
    with blamed_on(f"cannot compile {name}", is_quiet=False), record() as report, warm_up():
        accelerate(model, given, mode=arguments.mode, dynamic=arguments.dynamic)
        with waiting(f"warming {kind} up", is_shown=options.progress) as wait:
            for call in _counted(calls.warming, wait):
                call(model)
    with waiting(f"writing {output}", is_shown=options.progress):
        save(model, output)

    built = report.to_dict()
    facts = {"precision": outcome.precision_in_words(built, options.precision)}
    if eager is not None:
        with waiting("comparing the file with eager", is_shown=options.progress):
            load(model, output, _MEASURING)
            facts |= outcome.measured(model, eager, calls, options, arguments.seconds)
    facts["size"] = f"{words.size(output.stat().st_size)}; the service still needs the checkpoint"
    print(f"Wrote {output}: {len(built['graphs'])} graph(s), {time.perf_counter() - start:.0f} s.")
    for label, fact in facts.items():
        print(f"  {label:<11}{fact}")
    print(f"Pass a {kind} to fxsplit_backend.load(model, {str(output)!r}).")


def _check(arguments: argparse.Namespace, output: Path) -> None:
    check_seconds(arguments.seconds)
    check_paths(arguments.samples)
    if arguments.device == "meta":
        raise ValueError("meta tensors compute nothing, so there is nothing to build")
    if output.is_dir():
        raise ValueError(f"{output} is a folder; -o takes the name of a file")
    if output.exists() and any(output.samefile(path.expanduser()) for path in arguments.samples):
        raise ValueError(f"-o would write over the samples in {output}")
    if arguments.samples and arguments.inputs:
        raise ValueError("--samples and --input both give the inputs; leave one out")
    if arguments.kind is not None and not is_hugging_face(arguments.model):
        raise ValueError("--class is for Hugging Face models; a factory makes its own")


def _load(arguments: argparse.Namespace) -> tuple[Caller, Arguments]:
    """Returns the model's caller, and the arguments that a factory or `--input` gives it."""
    if is_hugging_face(name := arguments.model):
        model = hugging_face.load_as_served(name, arguments.kind, arguments.device)
        return caller_for(model, name), ((), {})
    model, args, kwargs = with_inputs(arguments)
    return caller_for(model, None), (args, kwargs)


def _choose_calls(
    arguments: argparse.Namespace, caller: Caller, example: Arguments, options: Options
) -> TypicalCalls:
    """Says what they are made of."""
    if arguments.samples:
        samples, total = read_samples(arguments.samples, caller.kinds)
        counts = Counter(sample.kind for sample in samples)
        what = words.listed([words.count_of(count, kind) for kind, count in counts.items()])
        what += f", drawn from {total:,}" * (total > len(samples))
    else:
        samples = stand_ins(caller, example, [*map(InputSpec.parse, arguments.inputs)])
        is_text = samples[0].kind == "text"
        what = f"{len(samples)} built-in sentences" if is_text else f"a call on {samples[0].where}"
        if options.precision:
            warn(
                f"{options.precision} is calibrated on {what}, so the error may be larger on your "
                "own inputs. Give some dozens of those with --samples."
            )
    calls = typical_calls(caller, samples)
    split = f" {len(samples) - calls.kept_out} warm the model up, and {calls.kept_out} test it."
    print(f"Samples: {what}.{split * bool(calls.kept_out)}", flush=True)
    return calls


def _eager_twin(model: Any) -> Any:
    """None if the model cannot be copied."""
    with blamed_on("cannot build"):
        models_in(model)
    try:
        return twin_of(model)
    except (TypeError, RuntimeError, copy.Error) as error:
        warn(f"The model cannot be copied, so it is not compared with eager: {one_line(error)}")
        return None


def _try_in_eager(name: str, eager: Any, calls: Sequence[SampleCall], wait: Wait) -> None:
    """Names a sample that the model does not take, before the wait for a trace."""
    with outcome.undoing(eager, calls):
        for call in _counted(calls, wait):
            with blamed_on(f"{name} fails on {call.where}"):
                call(eager)


def _counted(calls: Sequence[SampleCall], wait: Wait) -> Iterator[SampleCall]:
    for number, call in enumerate(calls, 1):
        wait.doing = f"call {number} of {len(calls)}"
        yield call
