"""What each rank runs for test_ranks.py. It writes each scenario's outcome to a file."""

import gc
import json
import os
import sys
import traceback
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.placement import Device, PlacementError, place

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(sys.argv[1])
DEVICES = [Device(f"cpu{index}", "1GB") for index in range(WORLD)]
EAGER = {"targets": ["eager"]}


class Skips(nn.Module):
    """Tied weights, a skip over the middle, a late input, and a transposed tensor at a cut."""

    def __init__(self):
        super().__init__()
        self.embed, self.middle, self.head = nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9)
        self.head.weight = self.embed.weight
        self.scale = torch.rand(8)

    def forward(self, ids, *, mask, shift=0.0):
        early = self.embed(ids)
        turned = self.middle(early.tanh()).transpose(1, 2)
        late = turned.transpose(1, 2).view(-1, 8).view(early.shape) * self.scale
        late[:, 0] += 1
        return {"logits": self.head((late + early) * mask[..., None] + shift), "early": early}


def chain(layers=6):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(layers))).eval()


def check(pipeline, model, *args, **kwargs):
    result = pipeline(*args, **kwargs)
    if pipeline.is_last:
        torch.testing.assert_close(result, model(*args, **kwargs))
    else:
        assert result is None
    return result


def each_stage_runs_on_an_engine_inside_named_ranges():
    model, x = chain(), torch.randn(4, 32)
    pipeline = place(model, (x,), DEVICES).pipeline(microbatches=2)
    assert pipeline.is_last == (RANK == WORLD - 1)
    with fxsplit.record() as report:
        first = check(pipeline, model, x)
    ((piece,),) = [graph["pieces"] for graph in report.to_dict()["graphs"]]
    assert (piece["target"], piece["calls"]["engine"]) == ("openvino", 2)
    with torch.profiler.profile() as profile:
        check(pipeline, model, -x)
    assert sum("_run_on_acc_0" in event.name for event in profile.events()) == 2
    if pipeline.is_last:
        torch.testing.assert_close(first, model(x))


def other_shapes_and_modes_work_and_only_the_first_rank_needs_inputs():
    model, x = chain(), torch.randn(2, 32)
    pipeline = place(model, (x,), DEVICES).pipeline(2, options=EAGER)
    with torch.inference_mode():
        check(pipeline, model, torch.randn(5, 32))
    check(pipeline, model, torch.randn(5, 32))
    result = pipeline(x) if RANK == 0 else pipeline()
    torch.testing.assert_close(result, model(x) if pipeline.is_last else None)


def a_rank_holds_only_its_own_weights():
    model, x = chain(), torch.randn(2, 32)
    expected = model(x).detach()
    alive = weakref.WeakValueDictionary(model.named_parameters())
    placement = place(model, (x,), DEVICES)
    pipeline = placement.pipeline(2, options=EAGER)
    del model
    gc.collect()
    own = {f"{3 * RANK + layer}.{kind}" for layer in range(3) for kind in ("weight", "bias")}
    assert set(alive) == set(pipeline.state_dict()) == own
    torch.testing.assert_close(pipeline(x), expected if pipeline.is_last else None)


def a_meta_llama_loads_from_a_checkpoint_and_returns_its_cache():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (2, 5))
    model.save_pretrained(FOLDER / "llama", max_shard_size="10KB")  # Only rank 0 writes.
    dist.barrier()
    with torch.device("meta"):
        weightless = transformers.LlamaForCausalLM(config).eval()
    placement = place(weightless, (ids,), DEVICES)
    pipeline = placement.pipeline(2, checkpoint=FOLDER / "llama", options=EAGER)
    result, expected = pipeline(ids), model(ids)
    ends = ["model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.down_proj.weight"]
    assert [name for name in ends if name in pipeline.state_dict()] == [ends[RANK]]
    if pipeline.is_last:
        torch.testing.assert_close(result.logits, expected.logits)
        caches = (output.past_key_values.layers[0].keys for output in (result, expected))
        torch.testing.assert_close(*caches)


def what_one_rank_refuses_all_refuse():
    model, x = chain(), torch.randn(4, 32)
    with pytest.raises(PlacementError, match=r"needs 3 rank\(s\), but the world size is 2"):
        place(model, (x,), [*DEVICES, Device("cpu2", "1GB")]).pipeline()
    with pytest.raises(PlacementError, match="different placements or microbatches"):
        place(model, (x,), DEVICES).pipeline(1 + RANK)
    model[5].to("meta")
    with pytest.raises(PlacementError, match=r"5\.bias has no data"):
        place(model, (x,), DEVICES).pipeline()


def replicas_take_inputs_of_their_own():
    model, x = chain(1), torch.randn(2, 32) + RANK
    placement = place(model, (x,), DEVICES, strategy="size_based", saturate_host=True)
    torch.testing.assert_close(placement.pipeline(2, options=EAGER)(x), model(x))


def a_stage_that_raises_stops_the_other_ranks():
    model, ids = nn.Sequential(nn.Embedding(4, 32), *chain(2)), torch.tensor([0, 1])
    pipeline = place(model, (ids,), DEVICES).pipeline(2, options=EAGER)
    check(pipeline, model, ids)
    with pytest.raises(fxsplit.FxsplitError, match=("index out of range", "lost another")[RANK]):
        pipeline(ids + 9)
    with pytest.raises(fxsplit.FxsplitError, match="stopped in an earlier call"):
        pipeline(ids)


def skips_and_tied_weights_cross_a_middle_stage():
    model, ids, mask = Skips(), torch.randint(9, (4, 3)), torch.rand(4, 3) > 0.3
    kwargs = {"mask": mask, "shift": 0.5}
    (whole,) = place(model, (ids,), DEVICES[:1], kwargs=kwargs).partitions
    cut = whole.nodes.index("transpose")
    stages = {name: (index > 1) + (index > cut) for index, name in enumerate(whole.nodes)}
    maps = {"node_to_partition": stages, "partition_to_devices": {0: 2, 1: 0, 2: 1}}
    placement = place(model, (ids,), DEVICES, kwargs=kwargs, strategy="aot_based", **maps)
    pipeline = placement.pipeline(4, options=EAGER)
    assert ("embed.weight" in pipeline.state_dict()) == (RANK != 1)
    check(pipeline, model, ids, **kwargs)


def spare_ranks_hand_the_result_to_the_last():
    model, x = torch.fx.symbolic_trace(chain()), torch.randn(2, 32)
    pipeline = place(model, (x,), DEVICES, strategy="size_based").pipeline(2, options=EAGER)
    assert (check(pipeline, model, x) is not None) == (RANK == WORLD - 1)


def a_rank_that_dies_is_an_error_on_the_others():
    model, x = chain(), torch.randn(2, 32)
    pipeline = place(model, (x,), DEVICES).pipeline(2, options=EAGER)
    check(pipeline, model, x)
    dist.barrier()
    if RANK == 1:
        os._exit(3)
    with pytest.raises(fxsplit.FxsplitError, match="lost another rank"):
        pipeline(x)


if __name__ == "__main__":
    warnings.simplefilter("error", fxsplit.FxsplitWarning)
    outcomes = {}
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        try:
            globals()[name]()
            outcomes[name] = "passed"
        except BaseException:  # pytest's failures are not Exceptions.
            outcomes[name] = traceback.format_exc()
        (FOLDER / f"{RANK}.json").write_text(json.dumps(outcomes))
