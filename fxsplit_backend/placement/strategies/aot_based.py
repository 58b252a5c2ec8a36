"""The user's own maps of node to partition and of partition to devices."""

from collections.abc import Mapping, Sequence
from typing import Any

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.mappings import keys_for


def aot_based(
    cost: CostModel,
    node_to_partition: Mapping[Any, int],
    partition_to_devices: Mapping[int, int | Sequence[int]],
) -> Layout:
    """A node between mapped modules goes with the latest node that it reads."""
    workload = cost.workload
    chosen: dict[int, int] = {}
    for op, keys in enumerate(keys_for(workload, node_to_partition, "node_to_partition")):
        wanted = [node_to_partition[key] for key in keys]
        for key, partition in zip(keys, wanted, strict=True):
            if not isinstance(partition, int):
                raise PlacementError(f"the partition of {key} must be an int, not {partition!r}")
        if len(set(wanted)) > 1:
            raise PlacementError(
                f"{', '.join(map(str, keys))} must be in one partition: what passes between them "
                "is not a tensor of fixed shape"
            )
        wanted += [chosen[p] for p in reversed(workload.producers[op]) if p in chosen]
        if wanted:
            chosen[op] = wanted[0]
    # What is left comes before every mapped module, and goes with the first.
    first = next(iter(chosen.values()))
    partition_of = [chosen.get(op, first) for op in range(len(workload.ops))]
    devices_of = {p: _devices(cost, partition_to_devices, p) for p in sorted(set(partition_of))}
    return Layout(partition_of, devices_of)


def _devices(cost: CostModel, given: Mapping[int, Any], partition: int) -> tuple[int, ...]:
    found = given.get(partition, ()) if isinstance(given, Mapping) else ()
    ids = tuple(found) if isinstance(found, list | tuple) else (found,)
    if not ids:
        raise PlacementError(f"partition_to_devices gives partition {partition} no device")
    for device in ids:
        if not isinstance(device, int) or device not in cost.devices:
            raise PlacementError(
                f"partition {partition} is on device {device!r}, but the devices' logical ids are "
                f"{', '.join(map(str, cost.devices))}"
            )
    return tuple(dict.fromkeys(ids))
