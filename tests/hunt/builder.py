"""Writes a program line by line. Each line is run in eager, which tells whether it is valid.

A size is a number, or a tuple with one number for each call.
"""

import random
import re
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from tests.hunt.program import GLOBALS, Call, Program
from tests.hunt.values import KINDS

_THROUGH_DYNAMO = 0.04
_SYMBOLIC = 0.15
_FROZEN = 0.8
_ATTEMPTS = 12


class Invalid(Exception):
    """A line does not suit the value that it is given."""


class _Defined(TorchFunctionMode):
    """Eager's attention takes fewer keys than values, and then reads past the keys' memory."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is scaled_dot_product_attention and args[1].shape[-2] < args[2].shape[-2]:
            raise Invalid
        return func(*args, **kwargs or {})


def is_fixed(*sizes):
    return all(isinstance(size, int) for size in sizes)


class Builder:
    """The value in hand is called `x`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self._settings = {
            "through_dynamo": self.chance(_THROUGH_DYNAMO),
            "frozen": self.chance(_FROZEN),
            "threads": self.pick(1, 1, 1, 2),
        }
        self._symbolic = self.chance(_SYMBOLIC)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def start(self, shape, kinds, may_vary=(), channels_last=False, most_elements=1 << 18):
        """Begins afresh, with a call for each of `kinds`. The axes `may_vary` sometimes do."""
        self._kinds, self._most_elements = kinds, most_elements
        self._weights, self._lines, self._inputs = SimpleNamespace(), [], {}
        self._scopes = [{**GLOBALS, "s": self._weights} for _ in kinds]
        self._kept = []
        shape = list(shape)
        if self._symbolic and may_vary and len(kinds) > 1:
            for axis in self.random.sample(may_vary, self.random.randint(1, len(may_vary))):
                first, step = max(shape[axis], 2), self.pick(1, 1, 2, 3)
                shape[axis] = tuple(first + step * call for call in range(len(kinds)))
        self.input(shape, channels_last=channels_last and len(shape) > 2)

    @property
    def shape(self):
        return self.shape_of("x")

    def shape_of(self, name):
        shapes = [scope[name].shape for scope in self._scopes]
        return [n[0] if len(set(n)) == 1 else n for n in zip(*shapes, strict=True)]

    def input(self, shape, draw=None, channels_last=False):
        name = f"e{len(self._inputs)}" if self._inputs else "x"
        self._inputs[name] = []
        for call, (kind, scope) in enumerate(zip(self._kinds, self._scopes, strict=True)):
            tensor = (draw or KINDS[kind])([n if is_fixed(n) else n[call] for n in shape])
            if channels_last:
                tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
            scope[name] = tensor
            self._inputs[name].append(tensor)
        return name

    def weight(self, tensor):
        name = f"w{len(vars(self._weights))}"
        setattr(self._weights, name, tensor)
        return f"s.{name}"

    def normal(self, *shape, scale=1.0):
        if not is_fixed(*shape):
            raise Invalid
        return self.weight(torch.randn(shape) * scale)

    def keep(self):
        """A name that goes on standing for the value in hand."""
        self._kept.append(name := f"t{len(self._kept)}")
        self._lines.append(f"{name} = x")
        for scope in self._scopes:
            scope[name] = scope["x"]
        return name

    def alike(self):
        """A kept value with the shape of the one in hand, or else a new input."""
        names = [name for name in self._kept if self.shape_of(name) == self.shape]
        return self.pick(*names) if names else self.input(self.shape)

    def add(self, *lines):
        """Raises `Invalid`, and adds nothing, unless they leave a float32 `x` of a fair size."""
        scopes = [dict(scope) for scope in self._scopes]
        try:
            code = compile("\n".join(lines), "<program>", "exec")
            for scope in scopes:
                with _Defined():
                    exec(code, scope)
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError, ArithmeticError):
            raise Invalid from None
        for x in (scope["x"] for scope in scopes):
            is_float = isinstance(x, torch.Tensor) and x.dtype == torch.float32
            if not is_float or not x.dim() or not 0 < x.numel() <= self._most_elements:
                raise Invalid
        if len({scope["x"].dim() for scope in scopes}) > 1:
            raise Invalid
        self._scopes = scopes
        self._lines += lines

    def attempt(self, step):
        """Adds the lines that `step(self)` returns, drawing again while they are invalid."""
        for _ in range(_ATTEMPTS):
            try:
                self.add(*step(self).splitlines())
            except Invalid:
                continue
            return True
        return False

    def finish(self, title, also=(), exact=False):
        """The program returns `x`, and those of the names in `also` that are tensors."""
        scope = self._scopes[0]
        results = ["x", *(name for name in also if isinstance(scope.get(name), torch.Tensor))]
        lines = [*self._lines, f"return {', '.join(results)},"]
        words = re.findall(r"\w+", "\n".join(lines))
        unused = {f"{name} = x" for name in self._kept if words.count(name) == 1}
        inputs = {name: tensors for name, tensors in self._inputs.items() if name in words}
        lines = [f"def program(s, {', '.join(inputs)}):", *(x for x in lines if x not in unused)]
        calls = tuple(map(Call, self._kinds, zip(*inputs.values(), strict=True)))
        weights = {name: w for name, w in vars(self._weights).items() if name in words}
        return Program("\n    ".join(lines), calls, weights, title, exact, **self._settings)
