"""PyTorch as a target, for looking at a split without an engine in the way."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend._torch.host import for_the_host
from fxsplit_backend.target import Abilities, Region, Target


class Eager(Target):
    """Accepts every node, and runs each piece as it is."""

    name = "eager"
    freezes_weights = False

    @property
    def abilities(self) -> Abilities:
        return replace(super().abilities, computes_on_host_device=True)

    def describe(self) -> str:
        return f"torch {torch.__version__}; accepts every node, for debugging"

    def refusal(self, node: Node) -> str | None:
        return None

    def lower(self, region: Region) -> Callable[..., Any]:
        return for_the_host(region.module).forward
