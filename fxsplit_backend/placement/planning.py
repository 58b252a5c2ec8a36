"""Model -> trace -> workload -> cost model -> a strategy's layout -> placement."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import nn

from fxsplit_backend.errors import nearest
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.placement import strategies
from fxsplit_backend.placement.cost import CostModel
from fxsplit_backend.placement.devices import Device, by_logical_id, check_rate
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.mappings import given_latencies
from fxsplit_backend.placement.measure import measured_latencies
from fxsplit_backend.placement.packing import call_of
from fxsplit_backend.placement.partitions import renumbered
from fxsplit_backend.placement.placement import Placement
from fxsplit_backend.placement.stored import Settings
from fxsplit_backend.placement.strategies.aot_based import aot_based
from fxsplit_backend.placement.strategies.contiguous import check_each_node_fits
from fxsplit_backend.placement.strategies.saturate import saturated
from fxsplit_backend.placement.subject import Subject
from fxsplit_backend.placement.survey import survey

DEFAULT_LINK_BYTES_PER_SEC = 1e10


def place(
    model: nn.Module,
    args: Any,
    devices: Iterable[Device],
    *,
    kwargs: Mapping[str, Any] | None = None,
    strategy: str = "balanced",
    latencies: Literal["rates", "measure"] | Mapping[Any, Any] = "rates",
    link_bytes_per_sec: float = DEFAULT_LINK_BYTES_PER_SEC,
    node_to_partition: Mapping[Any, int] | None = None,
    partition_to_devices: Mapping[int, int | Sequence[int]] | None = None,
    saturate_host: bool = False,
    reuse_buffers: bool = True,
    options: Mapping[str, Any] | None = None,
) -> Placement:
    """Plan `model(*args, **kwargs)` across `devices`. The model may be on the meta device.

    docs/placement.md has the meaning of each argument. Raises PlacementError if nothing fits.
    """
    known = by_logical_id(devices)
    check_rate("link_bytes_per_sec", link_bytes_per_sec)
    _check_choices(strategy, latencies, (node_to_partition, partition_to_devices))
    parse_options(options)

    call, inputs = call_of(args, kwargs)
    subject = Subject.of(model, call)
    cost = CostModel(survey(subject.traced, reuse_buffers=reuse_buffers), known, link_bytes_per_sec)
    check_each_node_fits(cost)
    if isinstance(latencies, Mapping):
        cost = dataclasses.replace(cost, latencies=given_latencies(cost, latencies))
    elif latencies == "measure":
        measured = measured_latencies(subject, cost, inputs, options)
        cost = dataclasses.replace(cost, latencies=measured)

    if node_to_partition is not None and partition_to_devices is not None:
        layout = aot_based(cost, node_to_partition, partition_to_devices)
    else:
        layout = renumbered(strategies.SEARCHES[strategy](cost))
    if saturate_host:
        layout = saturated(cost, layout)
    source = "mapping" if isinstance(latencies, Mapping) else latencies
    return Placement(subject, cost, layout, Settings(strategy, source, reuse_buffers), options)


def _check_choices(strategy: Any, latencies: Any, maps: tuple[Any, Any]) -> None:
    if strategy not in strategies.NAMES:
        raise PlacementError(
            f"there is no strategy {strategy!r}; there are {', '.join(strategies.NAMES)}."
            + nearest(str(strategy), strategies.NAMES)
        )
    if not isinstance(latencies, Mapping) and latencies not in ("rates", "measure"):
        raise PlacementError(f"latencies must be 'rates', 'measure' or a dict, not {latencies!r}")
    if any((given is not None) != (strategy == "aot_based") for given in maps):
        raise PlacementError(
            "strategy='aot_based', node_to_partition and partition_to_devices go together: give "
            "all three or none"
        )
