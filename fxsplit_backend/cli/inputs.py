"""Input shapes as they are typed, such as `input_ids=1x32:int64`, and tensors of those shapes."""

import math
import re
from dataclasses import dataclass

import torch

from fxsplit_backend.errors import nearest

_SPEC = re.compile(r"(?:(?P<name>\w+)\s*=)?(?P<shape>[^:=]*)(?::(?P<dtype>.*))?")
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_MOST_ELEMENTS = 2**32


@dataclass(frozen=True)
class InputSpec:
    """An argument without a name is positional. One without a dtype gets the model's choice."""

    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None

    @staticmethod
    def parse(text: str) -> "InputSpec":
        match = _SPEC.fullmatch(text.strip())
        sizes = re.findall(r"[^xX,\s]+", match["shape"].strip().strip("()[]")) if match else []
        if not match or not sizes or not all(size.isdecimal() for size in sizes):
            raise ValueError(
                f"bad input shape {text!r}: expected whole numbers, as in 1x3x224x224 or "
                "input_ids=1x32:int64"
            )
        shape = tuple(map(int, sizes))
        if math.prod(size or 1 for size in shape) > _MOST_ELEMENTS:
            raise ValueError(f"input shape {text!r} has more than {_MOST_ELEMENTS:,} elements")
        if match["dtype"] is None:
            return InputSpec(match["name"], shape)
        dtype = match["dtype"].strip().lower().removeprefix("torch.")
        if dtype not in _DTYPES:
            raise ValueError(
                f"input {text!r}: there is no dtype {dtype!r}.{nearest(dtype, _DTYPES)}"
            )
        return InputSpec(match["name"], shape, _DTYPES[dtype])

    def tensor(self, usual: torch.dtype, generator: torch.Generator, device: str) -> torch.Tensor:
        """Normal floats; ones for a mask; else zeros and ones, which index any table."""
        name = self.name or ""
        dtype = self.dtype or (torch.int64 if name.endswith(("_ids", "attention_mask")) else usual)
        if device == "meta" or name.endswith("mask"):
            return torch.ones(self.shape, dtype=dtype, device=device)
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(self.shape, generator=generator).to(device, dtype)
        return torch.randint(2, self.shape, generator=generator).to(device, dtype)


def describe_call(args: tuple[object, ...], kwargs: dict[str, object]) -> str:
    """The arguments, in the notation of `--input`."""

    def describe(value: object) -> str:
        if not isinstance(value, torch.Tensor):
            return type(value).__name__
        return f"{'x'.join(map(str, value.shape))}:{str(value.dtype).removeprefix('torch.')}"

    words = [*map(describe, args), *(f"{name}={describe(v)}" for name, v in kwargs.items())]
    return " ".join(words) or "no inputs"
