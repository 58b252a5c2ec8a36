"""Real inputs from the user's files: texts, images, or saved tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fxsplit_backend.cli import hugging_face
from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.cli.models import is_hugging_face

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

#: Later samples are not read.
MOST = 64


def load_samples(paths: Sequence[Path], model: str) -> list[Arguments]:
    """A .txt has a text on each line, and a .pt a list of calls. Any other file is an image."""
    found: list[Arguments] = []
    for path in paths:
        if len(found) < MOST:
            with blamed_on(f"cannot read samples from {path}"):
                found += _read(path.expanduser(), model)
    if not found:
        raise ValueError(f"there are no samples in {', '.join(map(str, paths))}")
    return found[:MOST]


def _read(path: Path, model: str) -> list[Arguments]:
    if path.suffix.lower() in (".pt", ".pth"):
        saved = torch.load(path, weights_only=True)
        return list(map(_as_call, saved if isinstance(saved, list) else [saved]))
    if not is_hugging_face(model):
        raise ValueError("only a Hugging Face model takes texts or images; give others a .pt")
    if path.suffix.lower() != ".txt":
        return [_as_call(hugging_face.image_inputs(model, path))]
    texts = list(filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())))
    tokenizer = hugging_face.tokenizer_of(model, pads_left=False)
    return [_as_call(tokenizer(t, truncation=True, return_tensors="pt")) for t in texts[:MOST]]


def _as_call(sample: Any) -> Arguments:
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return (tuple(sample) if isinstance(sample, tuple | list) else (sample,)), {}
