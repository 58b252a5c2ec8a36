"""Gets a stage its weights, from the model or from a safetensors checkpoint, one at a time."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.errors import nearest
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.skeleton import Skeleton, without_weights


class Checkpoint:
    """A file, the index of a sharded checkpoint, or a folder with either."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.file_of: dict[str, Path] = {}
        try:
            for file in _files(self.path):
                with safe_open(file, "pt") as opened:
                    keys = opened.keys()
                for key in keys:
                    if self.file_of.setdefault(key, file) != file:
                        raise PlacementError(
                            f"{key} is in {self.file_of[key].name} and in {file.name}: name one"
                        )
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise PlacementError(
                f"cannot read {self.path} as a safetensors checkpoint: {error}"
            ) from error

    def read(self, key: str) -> Tensor:
        """A view of the mapped file."""
        with safe_open(self.file_of[key], "pt") as opened:
            tensor: Tensor = opened.get_tensor(key)
        return tensor

    def keys_for(self, names: Iterable[str]) -> dict[str, str]:
        """One of model and checkpoint may be a part of the other, as a base is of a classifier."""
        names = list(names)
        wanted = set(names)
        shifts = Counter({("", ""): sum(name in self.file_of for name in names)})
        shifts.update(
            (p, "") for name in names for p, rest in _splits(name) if rest in self.file_of
        )
        shifts.update(("", p) for key in self.file_of for p, rest in _splits(key) if rest in wanted)
        (best, count), *others = shifts.most_common(2)
        strip, add = ("", "") if others and others[0][1] == count else best
        keys = {name: add + name.removeprefix(strip) for name in names if name.startswith(strip)}
        keys = {name: name for name in names if name in self.file_of and not add} | keys
        return {name: key for name, key in keys.items() if key in self.file_of}


def _splits(name: str) -> list[tuple[str, str]]:
    return [(name[: i + 1], name[i + 1 :]) for i, letter in enumerate(name) if letter == "."]


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        indices = sorted(path.glob("*.safetensors.index.json"))
        files = _files(indices[0]) if len(indices) == 1 else sorted(path.glob("*.safetensors"))
        if not files:
            raise PlacementError("the folder has no .safetensors file")
        return files
    if path.suffix == ".json":
        shards = json.loads(path.read_bytes())["weight_map"].values()
        return [path.parent / shard for shard in sorted(set(shards))]
    return [path]


def load_weights(
    skeleton: Skeleton, names: Iterable[str], checkpoint: Checkpoint | None, device: torch.device
) -> dict[str, Tensor]:
    """With a checkpoint, the model gives only what a `state_dict` leaves out."""
    aliases = defaultdict(list)
    for name, first in skeleton.first_name.items():
        aliases[first].append(name)
    keys = checkpoint.keys_for(skeleton.first_name) if checkpoint else {}
    saved = skeleton.module.state_dict(keep_vars=True).keys()
    rebuilt: dict[str, Tensor] = {}
    weights = {}
    for name in sorted(names):
        shape = skeleton.shapes[name]
        key = next((keys[alias] for alias in aliases[name] if alias in keys), None)
        if checkpoint and key:
            stored = checkpoint.read(key)
            if stored.shape != shape.sizes:
                raise PlacementError(
                    f"{key} is {list(stored.shape)} in {checkpoint.path}, and "
                    f"{list(shape.sizes)} in the model"
                )
            weights[name] = stored.to(device, shape.dtype, copy=True)
        elif checkpoint and name in saved:
            hint = nearest(name, checkpoint.file_of)
            raise PlacementError(f"{checkpoint.path} has no {name}.{hint}")
        elif (own := skeleton.weight(name)) is not None:
            weights[name] = own if own.device == device else own.detach().to(device)
        elif name in saved:
            raise PlacementError(
                f"{name} has no data, as the model is on the meta device or has been freed: pass "
                "checkpoint= a safetensors file or folder"
            )
        else:
            rebuilt = rebuilt if name in rebuilt else _computed_buffers(skeleton, name)
            weights[name] = rebuilt[name].to(device, shape.dtype)
    return weights


def _computed_buffers(skeleton: Skeleton, name: str) -> dict[str, Tensor]:
    """A transformers model computes some buffers from its `config`, and saves none of them."""
    for path, module in skeleton.module.named_modules():
        prefix = f"{path}." if path else ""
        if name.startswith(prefix) and hasattr(module, "config_class"):
            with RandomState([torch.device("cpu")]), torch.device("cpu"), without_weights():
                fresh = type(module)(module.config)
            buffers = {prefix + key: buffer for key, buffer in fresh.named_buffers()}
            if name in buffers:
                return buffers
    raise PlacementError(
        f"{name} is on the meta device, and no checkpoint holds it, as it is not in the model's "
        "state_dict: build the model inside fxsplit_backend.placement.without_weights()"
    )
