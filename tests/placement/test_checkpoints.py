import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fxsplit_backend.placement import PlacementError, without_weights
from fxsplit_backend.placement.checkpoint import Checkpoint, load_weights
from fxsplit_backend.placement.skeleton import Skeleton


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.body[0].weight
        self.register_buffer("steps", torch.arange(4.0), persistent=False)


def load(path, names, context=without_weights):
    with context():
        skeleton = Skeleton(Net())
    return load_weights(skeleton, names, path and Checkpoint(path), torch.device("cpu"))


@pytest.fixture
def state():
    return {name: value.clone() for name, value in Net().state_dict().items()}


@pytest.mark.parametrize(
    "rename", [lambda k: k, lambda k: f"model.{k}", lambda k: k.removeprefix("body.")]
)
def test_names_may_differ_by_a_prefix_and_values_by_their_dtype(state, tmp_path, rename):
    save_file({rename(k): v.half() for k, v in state.items()}, tmp_path / "model.safetensors")
    weights = load(tmp_path, ["body.1.weight", "steps"])
    expected = {"body.1.weight": state["body.1.weight"].half().float(), "steps": torch.arange(4.0)}
    torch.testing.assert_close(weights, expected)


def test_a_tied_weight_is_found_under_any_of_its_names_in_any_shard(state, tmp_path):
    del state["body.0.weight"]
    shards = {name: f"{index}.safetensors" for index, name in enumerate(state)}
    for name, file in shards.items():
        save_file({name: state[name]}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert torch.equal(load(tmp_path, ["body.0.weight"])["body.0.weight"], state["head.weight"])


def test_what_cannot_be_loaded_is_named(state, tmp_path):
    path = tmp_path / "model.safetensors"
    del state["body.1.bias"]
    save_file({**state, "body.1.weight": torch.zeros(2)}, path)
    with pytest.raises(PlacementError, match=r"has no body\.1\.bias"):
        load(path, ["body.1.bias"])
    with pytest.raises(PlacementError, match=r"body\.1\.weight is \[2\] in .* \[4, 4\] in the"):
        load(path, ["body.1.weight"])
    with pytest.raises(PlacementError, match=r"steps is on the meta device.*without_weights"):
        load(path, ["steps"], lambda: torch.device("meta"))
    with pytest.raises(PlacementError, match=r"body\.0\.bias has no data.*checkpoint="):
        load(None, ["body.0.bias"])
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(PlacementError, match=r"cannot read .* as a safetensors checkpoint"):
        load(path, [])
