"""What a pipeline asks of NCCL, which needs a GPU for each rank."""

import os
from types import SimpleNamespace

import torch.distributed as dist

from fxsplit_backend.placement import Device
from fxsplit_backend.placement.ranks import Rank


def test_a_pipelines_group_raises_at_a_timeout_and_other_groups_are_left_alone(monkeypatch):
    variable = "TORCH_NCCL_BLOCKING_WAIT"
    monkeypatch.delenv(variable, raising=False)
    for name, value in {"is_initialized": True, "get_world_size": 1, "get_rank": 0}.items():
        monkeypatch.setattr(dist, name, lambda value=value: value)
    monkeypatch.setattr(dist, "new_group", lambda *args: os.getenv(variable))
    prediction = SimpleNamespace(stages=[SimpleNamespace(logical_device_ids=[0])], replicas=1)
    assert Rank(prediction, {0: Device("cpu", 1 << 30, 0)}, timeout=5).group == "1"
    assert variable not in os.environ
