"""Inductor's own CUDA graphs, which `mode="reduce-overhead"` chooses on a GPU."""

from collections.abc import Callable
from typing import Any

from fxsplit_backend._torch.cuda import static_inputs
from fxsplit_backend.target import Region
from fxsplit_backend.targets.cudagraphs.staging import owned, weight_positions
from fxsplit_backend.targets.inductor import Inductor


class InductorWithGraphs(Inductor):
    """Inductor lends its results until the next call, so the caller gets copies."""

    def lower(self, region: Region) -> Callable[..., Any]:
        config = {"triton.cudagraphs": True, **static_inputs(weight_positions(region))}
        compiled = Inductor(config=config).lower(region)
        return lambda *args: owned(compiled(*args))
