"""Piecewise CUDA graphs: each piece is captured once for each shape, and then replayed."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.graph.values import is_random, tensors_of
from fxsplit_backend.target import Abilities, Region
from fxsplit_backend.targets.cudagraphs import support
from fxsplit_backend.targets.cudagraphs.captures import Captures
from fxsplit_backend.targets.cudagraphs.device import Replay
from fxsplit_backend.targets.cudagraphs.staging import weight_positions
from fxsplit_backend.targets.gpu import GpuTarget, at_least_one
from fxsplit_backend.targets.inductor import Inductor


class CudaGraphs(GpuTarget):
    """Captures Inductor's kernels, or with `inductor=False` those that eager launches.

    `config` is Inductor's. `exclude_ops` are never captured, and `capturable_ops` are custom
    operators that only launch kernels on the current stream. A piece is captured for at most
    `max_shapes` shapes, and the host serves any others.
    """

    name = "cudagraphs"
    freezes_weights = False

    @property
    def abilities(self) -> Abilities:
        return replace(super().abilities, computes_on_host_device=True, builds_in_background=False)

    def __init__(
        self,
        *,
        inductor: bool = True,
        config: Mapping[str, Any] | None = None,
        exclude_ops: Any = (),
        capturable_ops: Any = (),
        max_shapes: int = 16,
    ) -> None:
        if config and not inductor:
            raise ValueError("config holds Inductor's settings, but inductor is False")
        # One capture cannot be made inside another.
        settings = {**(config or {}), "triton.cudagraphs": False}
        self._compiler = Inductor(config=settings) if inductor else None
        self._excluded = support.operator_names("exclude_ops", exclude_ops)
        self._capturable = support.operator_names("capturable_ops", capturable_ops)
        self._max_shapes = at_least_one("max_shapes", max_shapes)

    def refusal(self, node: Node) -> str | None:
        return support.refusal(node, self._excluded, self._capturable, self._compiler is not None)

    def lower(self, region: Region) -> Callable[..., Any]:
        self.check_machine()
        graph = region.module.graph
        devices = {t.device for node in graph.nodes for t in tensors_of(node) if t.is_cuda}
        if len(devices) != 1:
            raise FxsplitError(f"a CUDA graph runs on one GPU, and this piece has {len(devices)}")
        draws = any(map(is_random, graph.nodes)) or bool(self._capturable)
        function = self._compiler.lower(region) if self._compiler else region.module.forward
        capture = functools.partial(Replay, function, devices.pop(), draws)
        captures = Captures(
            capture, len(region.example_inputs), weight_positions(region), self._max_shapes
        )

        def run(*args: Any) -> Any:
            if torch.cuda.is_current_stream_capturing():  # The caller is making a larger graph.
                return function(*args)
            return captures(args)

        return run
