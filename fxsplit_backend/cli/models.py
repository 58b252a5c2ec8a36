"""Turns the command line's MODEL and `--input` into a model and the arguments to call it with."""

import argparse
import copy
import importlib
import operator
import os
import runpy
import sys
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from fxsplit_backend import _torch
from fxsplit_backend.cli import hugging_face
from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.cli.inputs import InputSpec, describe_call
from fxsplit_backend.errors import nearest
from fxsplit_backend.serving.modules import models_in

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

_FORMS = "MODEL is package.module:factory, file.py:factory, a .pt2 file or a Hugging Face name"
_OTHER_FILES = (".py", ".pt", ".pth", ".bin", ".onnx", ".safetensors", ".ckpt", ".json")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_FORMS.removeprefix("MODEL is "))
    parser.add_argument(
        "-i",
        "--input",
        "--input-shape",
        "--shape",
        dest="inputs",
        action="extend",
        nargs="+",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="the model's inputs, as in 1x3x224x224 or input_ids=1x32:int64",
    )
    parser.add_argument(
        "--device",
        help="move the model to this device; 'meta' builds it without its weights",
    )


def load_model(namespace: argparse.Namespace) -> Call:
    """The model in eval(), and `args` and `kwargs` that, unless on meta, it has been seen to take.

    Raises ValueError or ImportError, with the cause in one line.
    """
    model, args, kwargs = with_inputs(namespace)
    if namespace.device == "meta":  # Many models read a value in eager, and not when traced.
        return model, args, kwargs
    call = describe_call(args, kwargs) + ("" if args or kwargs else " (give them with --input)")
    with blamed_on(f"{namespace.model} fails on {call}"), torch.no_grad():
        model(*args, **kwargs)
    return model, args, kwargs


def twin_of(thing: Any) -> Any:
    """A copy of a model, or of an object that holds some, with the same weights and buffers."""
    tensors = [t for model in models_in(thing) for t in (*model.parameters(), *model.buffers())]
    return copy.deepcopy(thing, {id(tensor): tensor for tensor in tensors})


def is_hugging_face(name: str) -> bool:
    path = Path(name).expanduser()
    is_file = path.is_file() or path.suffix.lower() in (".pt2", *_OTHER_FILES)
    return not is_file and (":" not in name or path.exists())


def with_inputs(namespace: argparse.Namespace) -> Call:
    name, device = namespace.model, namespace.device
    if device is not None:
        with blamed_on(f"cannot use device {device!r}"):
            torch.empty(0, device=device)
    specs = [InputSpec.parse(text) for text in namespace.inputs]
    path = Path(name).expanduser()
    call: Call
    if is_hugging_face(name):
        call = hugging_face.load(name, device), (), {}
        specs = hugging_face.complete_inputs(call[0], specs)
    elif path.suffix.lower() == ".pt2":
        call = _exported(path, device)
    elif ":" in name and not path.exists():
        call = _from_factory(name, device)
    else:
        raise ValueError(f"cannot load {name!r}: {_FORMS}")
    model, args, kwargs = call
    if specs:
        with blamed_on("cannot make the inputs"):
            args, kwargs = tensors_for(specs, call, device)
    elif device is not None:
        args, kwargs = _torch.tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))
    return model, args, kwargs


def _exported(path: Path, device: str | None) -> Call:
    from torch.export.passes import move_to_device_pass

    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} was not written by torch.export.save: it is not a whole archive")
    with blamed_on(f"cannot load {path}"), path.open("rb") as file, warnings.catch_warnings():
        # Up to torch 2.12, loading warns of its own use of the archive's bytes.
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        program = torch.export.load(file)
        args, kwargs = program.example_inputs or ((), {})
        if device is not None:
            program = move_to_device_pass(program, device)
        return program.module(), args, kwargs


def _from_factory(name: str, device: str | None) -> Call:
    """A factory takes nothing, and returns `model`, `(model, args)` or `(model, args, kwargs)`."""
    factory = _find(name)
    with blamed_on(f"{name} failed"), torch.device("meta" if device == "meta" else "cpu"):
        made = factory if isinstance(factory, Module) else factory()
    model, *rest = made if isinstance(made, tuple) and made else (made,)
    kwargs = rest.pop() if rest and isinstance(rest[-1], dict) else {}
    if not callable(model) or len(rest) > 1:
        raise ValueError(
            f"{name} returned a {type(made).__name__}; expected a model, (model, args) or "
            "(model, args, kwargs)"
        )
    args = rest[0] if rest and isinstance(rest[0], tuple | list) else rest
    if isinstance(model, Module):
        with blamed_on(f"cannot prepare the model from {name}"):
            model = model.eval().to(device)
    return model, tuple(args), kwargs


def _find(name: str) -> Callable[[], Any]:
    where, _, attribute = name.rpartition(":")
    is_file = where.endswith(".py")
    path = Path(where).expanduser()
    if is_file and not path.is_file():
        raise ValueError(f"there is no file {where}")
    folder = str(path.absolute().parent) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    with blamed_on(f"cannot import {where!r}"):
        if is_file:
            module: Any = argparse.Namespace(**runpy.run_path(str(path), run_name=path.stem))
        else:
            module = importlib.import_module(where)
    try:
        found = operator.attrgetter(attribute)(module)
    except AttributeError:
        raise ValueError(
            f"{where} has no {attribute!r}.{nearest(attribute, dir(module))}"
        ) from None
    return found


def tensors_for(
    specs: Sequence[InputSpec], call: Call, device: str | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inputs in place of the model's own examples, whose dtypes they take."""
    model, examples, named_examples = call
    weights = list(model.parameters()) if isinstance(model, Module) else []
    floats = next((w.dtype for w in weights if w.is_floating_point()), torch.get_default_dtype())
    device = device or (str(weights[0].device) if weights else "cpu")
    generator = torch.Generator().manual_seed(0)

    def tensor(spec: InputSpec, example: Any) -> torch.Tensor:
        return spec.tensor(getattr(example, "dtype", floats), generator, device)

    positional = [spec for spec in specs if spec.name is None]
    by_position = dict(enumerate(examples))
    args = tuple(tensor(spec, by_position.get(i)) for i, spec in enumerate(positional))
    return args, {s.name: tensor(s, named_examples.get(s.name)) for s in specs if s.name}
