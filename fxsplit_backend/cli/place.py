"""`fxsplit place`: plan a model across several devices."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.cli.models import add_model_arguments, load_model
from fxsplit_backend.placement import Device, Placement, place
from fxsplit_backend.placement.devices import parse_size
from fxsplit_backend.placement.placement import checked_path
from fxsplit_backend.placement.planning import DEFAULT_LINK_BYTES_PER_SEC
from fxsplit_backend.placement.strategies import SEARCHES

_DEVICE = re.compile(r"(?:(?P<name>[^=]+)=)?\s*(?:(?P<count>[1-9]\d{0,2})\s*[x*]\s*)?(?P<rest>.*)")
_DTYPES = ("float32", "bfloat16", "float16")


def add_parser(subparsers: Any) -> None:
    summary = "plan a model across several devices"
    parser = subparsers.add_parser(
        "place", help=summary, description=summary, conflict_handler="resolve"
    )
    add_model_arguments(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "-d",
        "--devices",
        "--device",  # Takes over the other commands' flag, which `--meta` stands in for.
        action="extend",
        nargs="+",
        metavar="[NAME=][Nx]MEMORY[:FLOPS[:BANDWIDTH]]",
        help="as in 8x80GB, or small=24GiB big=80GB:300TFLOPS:2TB/s",
    )
    source.add_argument("--load", metavar="FILE", help="show a saved placement of this model")
    parser.add_argument("--strategy", choices=SEARCHES, default="balanced")
    parser.add_argument("--saturate-host", action="store_true", help="replicate on spare devices")
    parser.add_argument("--measure", action="store_true", help="time the nodes on this machine")
    parser.add_argument(
        "--link",
        type=_argument(_rate),
        default=DEFAULT_LINK_BYTES_PER_SEC,
        metavar="RATE",
        help="between two devices (default: 10GB/s)",
    )
    parser.add_argument(
        "--meta",
        action="store_true",
        help="call a factory on the meta device; a Hugging Face model is always built there",
    )
    parser.add_argument("--dtype", choices=_DTYPES, help="plan for weights and inputs of this type")
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        type=_argument(checked_path),
        default=[],
        metavar="FILE",
        help="also save it as .json, .html or .txt; may be repeated",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    devices = parse_devices(arguments.devices or [])
    by_name = ":" not in arguments.model and not arguments.model.lower().endswith(".pt2")
    arguments.device = "meta" if arguments.meta or by_name else None
    model, args, kwargs = load_model(arguments)
    if arguments.dtype and isinstance(model, torch.nn.Module):
        dtype = getattr(torch, arguments.dtype)
        model = model.to(dtype)
        args, kwargs = _torch.tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
        )
    if arguments.load:
        placement = Placement.load(arguments.load, model, args, kwargs=kwargs)
    else:
        placement = place(
            model,
            args,
            devices,
            kwargs=kwargs,
            strategy=arguments.strategy,
            latencies="measure" if arguments.measure else "rates",
            link_bytes_per_sec=arguments.link,
            saturate_host=arguments.saturate_host,
        )
    print(placement, flush=True)
    for path in arguments.output:
        placement.save(path)


def parse_devices(words: Sequence[str]) -> list[Device]:
    """A comma after a unit parts devices too, and a unit on its own belongs to the word before."""
    specs: list[str] = []
    for word in words:
        for spec in filter(None, re.split(r"(?<=[A-Za-z])\s*,\s*", word.strip())):
            if specs and specs[-1][-1].isdigit() and spec[0].isalpha() and "=" not in spec:
                specs[-1] += f" {spec}"
            else:
                specs.append(spec)
    devices: list[Device] = []
    for spec in specs:
        match = _DEVICE.match(spec)
        assert match is not None
        memory, *rates = match["rest"].split(":")
        if len(rates) > 2:
            raise ValueError(f"{spec!r} is not a device: expected MEMORY[:FLOPS[:BANDWIDTH]]")
        given = dict(zip(("flops_per_sec", "mem_bytes_per_sec"), map(_rate, rates), strict=False))
        count, name = int(match["count"] or 1), (match["name"] or "").strip()
        for index in range(count):
            own = f"{name}{index if count > 1 else ''}" if name else f"device{len(devices)}"
            devices.append(Device(own, memory, None, **given))
    return devices


def _rate(text: str) -> int:
    return parse_size(re.sub(r"(?i)\s*(flops?)?(/s)?\s*$", "", text, count=1))


def _argument(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse shows the message of an ArgumentTypeError only."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
