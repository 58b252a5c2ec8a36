"""This process's part in a pipeline: its stage, its device and its process group."""

import atexit
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fxsplit_backend.placement.devices import Device
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.prediction import Prediction
from fxsplit_backend.targets.ir_target.process import default_in_environment


class Rank:
    """Ranks run the stages in order, one replica after another.

    A plan may need fewer devices than it was given. Launched with a rank for each all the same,
    the spare ranks are empty stages at the end, so that the last rank still has the result.
    """

    def __init__(self, prediction: Prediction, devices: Mapping[int, Device], timeout: float):
        stages, replicas = prediction.stages, prediction.replicas
        needed = len(stages) * replicas
        launched = dist.is_initialized() or "WORLD_SIZE" in os.environ
        world = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", 1))
        if world != needed and (world != len(devices) or not launched):
            found = f"the world size is {world}" if launched else "this is a single process"
            copies = f" in {replicas} replicas" if replicas > 1 else ""
            raise PlacementError(
                f"the placement has {len(stages)} stage(s){copies} and needs {needed} rank(s), but "
                f"{found}: launch it with torchrun --nproc-per-node {needed}"
            )
        ids = [stage.logical_device_ids[copy] for copy in range(replicas) for stage in stages]
        ids += [id_ for id_ in devices if id_ not in ids][: world - needed]
        all_gpus = all(device_for(devices[id_]).type == "cuda" for id_ in ids)
        self.number = dist.get_rank() if dist.is_initialized() else int(os.getenv("RANK", 0))
        self.device = device_for(devices[ids[self.number]])
        self.wire = self.device if all_gpus else torch.device("cpu")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

        backend, limit = "nccl" if all_gpus else "gloo", timedelta(seconds=timeout)
        if not dist.is_initialized():
            alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(backend, timeout=limit, **({} if launched else alone))
            atexit.register(_leave)
        starts = range(0, needed, len(stages))
        for start, end in zip(starts, [*starts[1:], world], strict=True):
            # Otherwise NCCL ends the process at a timeout, where gloo raises.
            with default_in_environment("TORCH_NCCL_BLOCKING_WAIT", "1"):
                group = dist.new_group(list(range(start, end)), limit, backend)
            if start <= self.number < end:
                self.group, self.stage, self.stages = group, self.number - start, end - start

    def from_first(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, group=self.group, group_src=0, device=self.wire)
        return box[0]

    def from_all(self, value: Any) -> list[Any]:
        values = [None] * self.stages
        dist.all_gather_object(values, value, self.group)
        return values


def device_for(device: Device) -> torch.device:
    """What this process computes on when it stands for `device`."""
    if device.name.lower().startswith("cpu") or not torch.cuda.is_available():
        return torch.device("cpu")
    if re.fullmatch(r"cuda:\d+", device.name):
        return torch.device(device.name)
    return torch.device("cuda", int(os.getenv("LOCAL_RANK", 0)))


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
