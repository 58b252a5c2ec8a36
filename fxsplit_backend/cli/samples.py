"""Reads real inputs from the user's files: texts, images, sounds, or saved calls."""

import argparse
import importlib
import json
import random
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.report import words

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Kind = Literal["text", "image", "sound", "saved call"]

#: Of more samples, so many are drawn.
MOST = 64
_LONGEST_SOUND = 30  # Seconds.

_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "text": (".txt", ".jsonl"),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm"),
    "sound": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"),
    "saved call": (".pt", ".pth"),
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
_FORMS: dict[Kind, str] = {
    "text": "texts (a .txt or a .jsonl, with one on each line)",
    "image": "images",
    "sound": "sounds (.wav, .flac, .mp3, .ogg)",
    "saved call": "saved calls (a .pt from torch.save)",
}


@dataclass(frozen=True)
class Sound:
    """One channel, with `rate` values a second."""

    values: np.ndarray
    rate: int

    def at(self, rate: int) -> np.ndarray:
        return _library("soxr").resample(self.values, self.rate, rate)


@dataclass(frozen=True)
class Sample:
    """`value` is a string or a pair of them, a PIL image, a `Sound`, or `Arguments`."""

    kind: Kind
    where: str
    value: Any


def places_of(samples: Sequence[Sample]) -> str:
    return " or ".join(dict.fromkeys(sample.where for sample in samples))


def add_samples_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--samples",
        action="extend",
        nargs="+",
        type=Path,
        default=[],
        metavar="PATH",
        help=f"real inputs, as files or folders: {'; '.join(_FORMS.values())}",
    )


def check_paths(paths: Sequence[Path]) -> None:
    """Lets a misspelt name fail before a model is loaded."""
    for path in paths:
        if not path.expanduser().exists():
            raise ValueError(f"cannot read samples from {path}: there is no such file or folder")


def read_samples(paths: Sequence[Path], kinds: Sequence[Kind]) -> tuple[list[Sample], int]:
    """Returns up to `MOST` distinct samples in a fixed random order, and how many there are.

    `kinds` are those that the model takes.
    """
    files = dict.fromkeys(file for path in paths for file in _files(path.expanduser(), kinds))
    found: dict[Any, Sample] = {}
    for path, kind in files:
        with blamed_on(f"cannot read samples from {path}"):
            for sample in _LISTERS[kind](path):
                found.setdefault(sample.value if kind == "text" else id(sample), sample)
    if not found:
        raise ValueError(f"there are no samples in {words.listed(list(map(str, paths)))}")
    drawn = random.Random(0).sample(list(found.values()), min(len(found), MOST))
    return list(map(_decoded, drawn)), len(found)


def _files(path: Path, kinds: Sequence[Kind]) -> list[tuple[Path, Kind]]:
    """A folder gives its files of one kind, since labels and notes may lie beside them."""
    taken = f"this model takes {' or '.join(_FORMS[kind] for kind in kinds)}"
    if not path.is_dir():
        # Pillow knows many more formats than a folder is searched for, and a pipe has no suffix.
        other = "image" if "image" in kinds else None if path.suffix else kinds[0]
        kind = _KINDS.get(path.suffix.lower(), other)
        if kind is None or kind not in kinds:
            raise ValueError(f"cannot read samples from {path}, a {path.suffix} file: {taken}")
        return [(path, kind)]
    inside = [
        file
        for file in sorted(path.rglob("*"))
        if not file.is_dir() and not any(p.startswith(".") for p in file.relative_to(path).parts)
    ]
    for kind in kinds:
        if files := [(file, kind) for file in inside if file.suffix.lower() in _SUFFIXES[kind]]:
            return files
    raise ValueError(f"there are no samples in the folder {path}: {taken}")


def _texts(path: Path) -> Iterator[Sample]:
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            text: Any = line.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise ValueError(f"line {number} is not UTF-8; save the file as UTF-8") from None
        if text and path.suffix.lower() == ".jsonl":
            text = _from_json(text, number)
        if text:
            yield Sample("text", f"line {number} of {path}", text)


def _from_json(line: str, number: int) -> str | tuple[str, str]:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON: {error.msg}") from None
    match value:
        case str(text) | {"text": str(text)}:
            return text.strip()
        case [str(first), str(second)]:
            return first, second
    raise ValueError(
        f'line {number} is neither a string, nor a list of two, nor an object with a "text"'
    )


def _saved_calls(path: Path) -> Iterator[Sample]:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is not a whole archive from torch.save")
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise ValueError(
            f"it holds {words.listed(sorted(classes))}, and loading that could run code. Save "
            "only tensors, numbers, tuples and plain dicts, as in dict(tokenizer(...))"
        )
    saved = torch.load(path, map_location="cpu", weights_only=True)
    for number, call in enumerate(saved if isinstance(saved, list) else [saved], 1):
        yield Sample("saved call", f"call {number} of {path}", _as_arguments(call))


def _as_arguments(call: Any) -> Arguments:
    if isinstance(call, Mapping):
        return (), dict(call)
    return (tuple(call) if isinstance(call, tuple | list) else (call,)), {}


def _image(path: Path) -> Any:
    with _library("PIL.Image").open(path) as image:
        return _library("PIL.ImageOps").exif_transpose(image).convert("RGB")


def _sound(path: Path) -> Sound:
    with _library("soundfile").SoundFile(path) as file:
        values = file.read(_LONGEST_SOUND * file.samplerate, dtype="float32", always_2d=True)
        if not len(values):
            raise ValueError("it holds no sound")
        return Sound(values.mean(axis=1), file.samplerate)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"{error}: pip install 'fxsplit[samples]'") from None


def _decoded(sample: Sample) -> Sample:
    if (decode := _DECODERS.get(sample.kind)) is None:
        return sample
    with blamed_on(f"cannot read the {sample.kind} {sample.where}"):
        return replace(sample, value=decode(sample.value))


#: An image or a sound is listed by its path, and decoded only if it is drawn.
_LISTERS: dict[Kind, Callable[[Path], Iterable[Sample]]] = {
    "text": _texts,
    "image": lambda path: [Sample("image", str(path), path)],
    "sound": lambda path: [Sample("sound", str(path), path)],
    "saved call": _saved_calls,
}
_DECODERS: dict[Kind, Callable[[Path], Any]] = {"image": _image, "sound": _sound}
