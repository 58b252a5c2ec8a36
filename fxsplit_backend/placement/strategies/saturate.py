"""Replicates a layout over spare devices."""

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.prediction import predict


def saturated(cost: CostModel, layout: Layout) -> Layout:
    """Adds whole copies while devices remain, each part on the smallest that holds it."""
    needs = cost.used(layout)
    try:
        for stage in predict(cost, layout).stages:
            needs.update(dict.fromkeys(stage.logical_device_ids, stage.used_mem_bytes))
    except PlacementError:
        pass  # It is no pipeline, so a copy needs no room for tensors that pass through.
    spare = sorted((device for device in cost.devices if device not in needs), key=cost.capacity)
    devices_of = {partition: layout.devices_of[partition] for partition in layout.partition_of}
    while True:
        replica = {}
        for device in needs:
            found = next((other for other in spare if cost.capacity(other) >= needs[device]), None)
            if found is None:
                return layout._replace(devices_of=devices_of)
            spare.remove(found)
            replica[device] = found
        for partition in devices_of:
            devices_of[partition] += tuple(replica[d] for d in layout.devices_of[partition])
