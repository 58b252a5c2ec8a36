"""A model taken apart into a copy that has no data, which is what gets traced, and its weights."""

import contextlib
import copy
import weakref
from collections.abc import Collection, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit_backend._torch.export import FakeTensorMode
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.packing import Shape


class Skeleton:
    """A weight is a parameter, a buffer or a tensor attribute. Tied ones go by their first name."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise PlacementError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self.name = type(model).__name__
        self.first_name: dict[str, str] = {}
        self.shapes: dict[str, Shape] = {}
        self._held: dict[str, Tensor] = {}
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        firsts: dict[int, str] = {}
        fakes: dict[int, object] = {}
        for name, tensor in _weights(model):
            self.first_name[name] = firsts.setdefault(id(tensor), name)
            if id(tensor) in fakes:
                continue
            if nn.parameter.is_lazy(tensor):
                raise PlacementError(f"{name} has no shape yet: call the model once first")
            self.shapes[name] = Shape.of(tensor)
            fake = self.fake(self.shapes[name])
            is_parameter = isinstance(tensor, nn.Parameter)
            fakes[id(tensor)] = nn.Parameter(fake, requires_grad=False) if is_parameter else fake
            if not tensor.is_meta:
                self._held[name] = tensor
        self._known: MutableMapping[str, Tensor] = weakref.WeakValueDictionary(self._held)
        try:
            self.module = copy.deepcopy(model, fakes)
        except (TypeError, RuntimeError) as error:
            raise PlacementError(f"{self.name} must work with copy.deepcopy: {error}") from error
        for module in self.module.modules():
            for name, tensor in _attributes(module):  # Export takes a fake one only as a buffer.
                delattr(module, name)
                module.register_buffer(name, tensor, persistent=False)

    def fake(self, shape: Shape) -> Tensor:
        """On the CPU, wherever the model is: operators and models take other paths on `meta`."""
        with torch.inference_mode(False), self._mode:
            return torch.empty(shape.sizes, dtype=shape.dtype, device="cpu")

    def weight(self, name: str) -> Tensor | None:
        """None for one on the meta device, and for one that was released and has been freed."""
        return self._known.get(name)

    def keep_only(self, names: Collection[str]) -> None:
        """Let the other weights go when the caller lets go of the model."""
        self._held = {name: self._known[name] for name in names if name in self._known}


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in _attributes(module):
            yield f"{path}.{name}".lstrip("."), tensor


def _attributes(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, value) for name, value in vars(module).items() if isinstance(value, Tensor)]


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Modules built inside have their parameters on the meta device, and their buffers for real.

    A checkpoint does not hold the buffers that a model computes as it is built.
    """

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return None  # Keeping the object keeps weights tied.
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
