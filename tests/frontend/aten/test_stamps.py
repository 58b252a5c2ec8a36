"""Like blocks go through AOTAutograd once, and give the ATen graph that it would have made."""

import contextlib
import copy
import random

import pytest
import torch
import transformers
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend._torch import fakes
from fxsplit_backend.frontend.aten import for_each_aten_graph, stamps
from fxsplit_backend.graph.origin import modules_of
from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.option_parser import parse_options
from tests.serving.test_generate import decoder
from tests.spies import served

pytestmark = pytest.mark.usefixtures("no_grad")


class Block(nn.Module):
    def __init__(self, width=16, scale=0.5, then=torch.tanh):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, width), nn.Linear(width, 8)
        self.scale, self.then = scale, then

    def forward(self, x):
        return self.then(x + self.down(self.up(self.norm(x)).relu()) * self.scale)


class Writing(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.9))


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x) * self.calls


class Aliasing(Block):
    """Returns a view of its input, which is then written."""

    def forward(self, x):
        self.last = super().forward(x)
        return x.view_as(x)


class Casting(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x).float()


class Transposing(nn.Module):
    def forward(self, x):
        return x.mT.contiguous().mT


def hooked():
    (block := Block()).register_forward_hook(lambda module, args, result: result + 1)
    return block


KINDS = [
    Block,
    lambda: Block(width=24),
    lambda: Block(scale=0.25),
    lambda: Block(then=torch.sin),
    lambda: Block(then=lambda x: x + torch.rand_like(x)),
    lambda: Block(then=lambda x: x[:, :].mT.mT),
    lambda: Casting(Block()),
    Writing,
    Counting,
    Aliasing,
    Transposing,
    hooked,
]


@pytest.fixture
def stamped(monkeypatch):
    """The blocks that were stamped out."""
    found, usual = [], stamps._stamp
    monkeypatch.setattr(stamps, "_stamp", lambda *args: found.append(args[2]) or usual(*args))
    return found


def traced(model, *args, changes=False):
    """The rows of its ATen graphs, and what those compute and write."""
    rows, (model, args) = [], copy.deepcopy((model, args))

    def compiler(captured):
        for node in captured.graph.graph.nodes:
            if layouts := [str((t.dtype, t.shape, t.stride())) for t in tensors_of(node)]:
                origin = [path for path, _ in modules_of(node)], node.stack_trace
                rows.append((str(node.target), layouts, *origin * (node.op == "call_function")))
        return lambda inputs: captured.graph(*inputs)

    def backend(graph, inputs):
        return for_each_aten_graph(graph, inputs, parse_options({}), compiler)

    torch.compiler.reset()
    torch.manual_seed(0)
    torch._dynamo.maybe_mark_dynamic(args[0], [0, 1] * changes)
    result = torch.compile(model, backend=backend)(*args)
    return rows, (result, args, list(model.buffers()))


def assert_as_unstamped(monkeypatch, *args, **kwargs):
    rows, values = traced(*args, **kwargs)
    with monkeypatch.context() as patch:
        patch.setattr(stamps, "repeated_blocks", lambda graph: [])
        usual_rows, usual_values = traced(*args, **kwargs)
    torch.testing.assert_close(values, usual_values, rtol=0, atol=0)
    assert rows == usual_rows


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))]
)
def test_any_stack_gives_the_unstamped_graph(seed, stamped, monkeypatch):
    draw = random.Random(seed)
    kinds = [KINDS[(3 * seed + i) % len(KINDS)] for i in range(3)] * 2 + [Block] * 2
    draw.shuffle(kinds)
    model = nn.Sequential(*(kind() for kind in [*kinds, Block, Block, Block]))
    x = torch.randn(3, 5, 8)
    with torch.inference_mode() if seed % 3 == 2 else contextlib.nullcontext():
        assert_as_unstamped(monkeypatch, model, x, changes=seed % 2)
    assert stamped


@pytest.mark.slow
def test_a_window_in_every_other_layer_stays_right(stamped):
    def chat(model):
        return model.generate(torch.arange(1, 10)[None], max_new_tokens=2, do_sample=False).tolist()

    windows = {"use_sliding_window": True, "sliding_window": 4, "num_hidden_layers": 4}
    windows["layer_types"] = ["sliding_attention", "full_attention"] * 2
    model = decoder(transformers.Qwen2Config, initializer_range=0.3, **windows)
    want = chat(model)
    with fxsplit.record() as report:
        assert chat(fxsplit.accelerate(model)) == want
    assert served(report) == (2, 0) and len(stamped) >= 4


@torch.library.custom_op("stamps_test::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    NOTES.append(float(x.sum()))


NOTES = []
note.register_fake(lambda x: None)
torch._higher_order_ops.effects._register_effectful_op(
    torch.ops.stamps_test.note.default, torch._higher_order_ops.effects._EffectType.ORDERED
)


def test_each_blocks_effect_happens():
    model, x = (
        nn.Sequential(*(Block(then=lambda x: note(x) or x) for _ in range(3))),
        torch.randn(2, 8),
    )
    NOTES.clear()
    model(x)
    traced(model, x)
    assert len(NOTES) == 6 and NOTES[:3] == pytest.approx(NOTES[3:])


def test_a_training_graph_is_not_stamped(stamped):
    model, x = nn.Sequential(Block(), Block(), Block()), torch.randn(2, 8)
    with torch.enable_grad():
        assert traced(model, x)[1][0].requires_grad and not stamped


def test_dynamo_runs_like_nodes_once_and_a_remembered_view_is_one(monkeypatch):
    def count(depth):
        runs.clear()
        model = nn.Sequential(*(Block(then=viewed) for _ in range(depth)))
        want = model(x := torch.randn(3, 8))
        torch.testing.assert_close(fxsplit.accelerate(model)(x), want)
        return len(runs)

    def viewed(x):
        x.mT[0].add_(x.mT[1])
        return x

    runs, usual = [], fakes.dynamo.run_node
    monkeypatch.setattr(fakes.dynamo, "run_node", lambda *args: runs.append(1) or usual(*args))
    assert count(6) - count(2) <= 4  # Only the write is run again.
