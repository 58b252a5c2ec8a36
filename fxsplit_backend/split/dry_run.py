"""Runs a graph on copies of its inputs and state, so that nothing of the caller's moves."""

import contextlib
import copy
import dataclasses
import operator
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter

from fxsplit_backend._torch.fx import FakeTensor
from fxsplit_backend._torch.random import RandomState


class Copier:
    """Copies tensors, and the modules and containers that hold them. What was aliased stays so.

    Unlike `deepcopy`, it takes tensors that autograd computed, and shares any other object, such
    as a lock or an engine's handle.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._storages: dict[Any, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._copy(value)
        return self._copies[id(value)][1]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, FakeTensor):
            return value.detach()
        if isinstance(value, torch.Tensor):
            tensor = copy.deepcopy(value.detach(), self._storages)
            is_parameter = isinstance(value, torch.nn.Parameter)
            return torch.nn.Parameter(tensor, value.requires_grad) if is_parameter else tensor
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, torch.jit.ScriptModule):
            return copy.deepcopy(value)
        if type(value) is tuple:
            return tuple(map(self, value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self, value))
        return self._copy_holder(value)

    def _copy_holder(self, value: Any) -> Any:
        is_record = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
        if isinstance(value, list | dict | SimpleNamespace) or is_record:
            duplicate = copy.copy(value)
        elif isinstance(value, torch.nn.Module):  # Copying a GraphModule would take its graph away.
            duplicate = object.__new__(type(value))
        else:
            return value
        self._copies[id(value)] = value, duplicate  # It may hold itself.
        if isinstance(value, list | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if self(item) is not item:
                    duplicate[key] = self(item)
        else:
            vars(duplicate).update({name: self(item) for name, item in vars(value).items()})
        return duplicate


class DryRun(Interpreter):
    """Interprets a module with `copier`'s copies of its weights, buffers and submodules."""

    def __init__(self, module: GraphModule, copier: Copier) -> None:
        super().__init__(module)
        self.copier = copier

    def fetch_attr(self, target: str) -> Any:
        return self.copier(operator.attrgetter(target)(self.module))

    def perform(self, values: Sequence[Any]) -> Any:
        """Run with one value for each placeholder."""
        self._values = dict(zip(self.graph.find_nodes(op="placeholder"), values, strict=True))
        return self.run(enable_io_processing=False)

    def run_node(self, node: torch.fx.Node) -> Any:
        return self._values[node] if node.op == "placeholder" else super().run_node(node)


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """No gradients inside, and afterwards the generators are where they were."""
    with RandomState.of_all_devices(), torch.inference_mode(False), torch.no_grad():
        yield
