import ast
import copy
import dataclasses
import gc
import pickle
import weakref
from urllib.parse import unquote

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fxsplit_backend.profiling import mark_block, mark_layers, register_layer
from fxsplit_backend.profiling.layers import marker
from fxsplit_backend.profiling.recorders import trace_of

X = torch.ones(2, 4)


def ranges_of(call):
    with torch.profiler.profile() as profile, torch.no_grad():
        call()
    events = [e for e in trace_of(profile)["traceEvents"] if e.get("cat") == "user_annotation"]
    return [e["name"] for e in sorted(events, key=lambda e: e["ts"])]


def markers_of(call):
    return [ast.literal_eval(text) for text in ranges_of(call) if text.startswith("{")]


def fields(*args, **kwargs):
    return ast.literal_eval(marker("m", *args, **kwargs))


class OwnCall(nn.Module):
    """As the layers of transformers are. Dynamo traces and guards torch's calling code for it."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def __call__(self, *args):
        return super().__call__(*args)

    def forward(self, x):
        return self.linear(x).relu()


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = OwnCall(), OwnCall()

    def forward(self, x):
        x = self.a(x)
        torch._dynamo.graph_break()
        return self.b(x)


class GemmaRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.variance_epsilon = 0.5


class TinyAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads, self.head_dim = 2, 8


CONV = {"in_chan": 2, "out_chan": 4, "groups": 1, "padding_mode": "zeros"}
STATIC_PARAMS = [
    (
        nn.Conv2d(2, 4, (3, 1), 2, 1),
        CONV
        | {"filter_dim": (3, 1), "stride": (2, 2), "padding": (1, 1), "dilation": (1, 1)}
        | {"transposed": False, "output_padding": (0, 0)},
    ),
    (
        nn.ConvTranspose1d(2, 4, 3, 2, output_padding=1),
        CONV
        | {"filter_dim": (3,), "stride": (2,), "padding": (0,), "dilation": (1,)}
        | {"transposed": True, "output_padding": (1,)},
    ),
    (
        nn.MaxPool2d(3, (2, 1), 1),
        {"filter_dim": [3, 3], "stride": [2, 1], "padding": [1, 1], "dilation": [1, 1]},
    ),
    (
        nn.AvgPool3d(2, ceil_mode=True),
        {"filter_dim": [2] * 3, "stride": [2] * 3, "padding": [0] * 3}
        | {"ceil_mode": True, "count_include_pad": True},
    ),
    (nn.AdaptiveAvgPool2d(1), {"output_size": [1, 1]}),
    (nn.AdaptiveAvgPool2d((None, 3)), {"output_size": [None, 3]}),
    (nn.Linear(np.int64(2), 3), {"in_features": 2, "out_features": 3}),
    (nn.BatchNorm1d(3, momentum=None), {"num_features": 3, "epsilon": 1e-5, "momentum": None}),
    (nn.ReLU(True), {"in_place": True}),
    (nn.Dropout2d(0.25), {"p": 0.25, "in_place": False}),
    (nn.Embedding(5, 3), {"num_embeddings": 5, "embedding_dim": 3}),
    (nn.UpsamplingNearest2d(scale_factor=2), {"scale_factor": 2.0}),
    (nn.LayerNorm(3), {"normalized_shape": (3,), "elementwise_affine": True, "epsilon": 1e-5}),
    (nn.RMSNorm(3), {"normalized_shape": (3,), "elementwise_affine": True, "epsilon": None}),
    (nn.GroupNorm(2, 4), {"num_groups": 2, "num_channels": 4, "affine": True, "epsilon": 1e-5}),
    (
        nn.MultiheadAttention(8, 2),
        {"embed_dim": 8, "num_heads": 2, "head_dim": 4, "dropout": 0.0, "batch_first": False},
    ),
    (GemmaRMSNorm(), {"epsilon": 0.5}),
    (TinyAttention(), {"num_heads": 2, "head_dim": 8}),
    (nn.Tanh(), None),
]


@pytest.mark.parametrize(("layer", "expected"), STATIC_PARAMS, ids=lambda x: type(x).__name__)
def test_static_params_describe_the_layer(layer, expected):
    assert fields(layer).get("StaticParams") == expected


def test_users_describe_their_own_classes_and_the_text_stays_readable():
    class Gate(nn.Linear):
        pass

    class Child(Gate):
        pass

    register_layer(Gate, lambda gate: {"dtype": gate.weight.dtype, "limit": float("inf")})
    assert fields(Child(1, 1))["StaticParams"] == {"dtype": "torch.float32", "limit": "inf"}
    with pytest.raises(TypeError, match="class"):
        register_layer(Gate(1, 1), dict)


@dataclasses.dataclass
class Box:
    item: object


LEAVES = st.lists(st.integers(0, 3), max_size=3).map(lambda shape: (torch.empty(shape), [shape]))
NESTS = st.recursive(
    LEAVES | st.sampled_from([None, "text", 3]).map(lambda value: (value, [])),
    lambda inner: st.tuples(
        st.sampled_from([list, tuple, Box, lambda items: dict(enumerate(items))]),
        st.lists(inner, max_size=3),
    ).map(lambda x: (x[0]([v for v, _ in x[1]]), [s for _, shapes in x[1] for s in shapes])),
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(NESTS)
def test_shapes_are_found_in_order_through_any_containers(nest):
    value, shapes = nest
    expected = dict.fromkeys(["Inputs", "Outputs", "mask"], shapes) if shapes else {}
    assert fields(None, value, {"mask": value}, value) == {"Module": "m", **expected}


def test_a_container_that_holds_itself_and_a_keyword_named_module_do_no_harm():
    loop = [X]
    loop.append(loop)
    assert fields(None, loop, {"Module": X}) == {"Module": "m", "Inputs": [[2, 4]]}


def test_markers_reach_torch_profiler_with_keyword_arguments():
    model = nn.Sequential(nn.Identity(), nn.AlphaDropout(), nn.Tanh())
    with mark_layers(model, prefix="net"):
        assert markers_of(lambda: model(input=X)) == [
            {"Module": "net", "input": [[2, 4]]},
            {"Module": "net.2", "Inputs": [[2, 4]]},
            {"Module": "net.2", "Outputs": [[2, 4]]},
            {"Module": "net", "Outputs": [[2, 4]]},
        ]


@pytest.mark.parametrize("name", ["it's", 'a "b"', "größe", "back\\slash"])
def test_any_name_survives_the_trace_file(name):
    model = nn.Tanh()
    with mark_layers(model, prefix=name):
        texts = ranges_of(lambda: model(X))
    assert [ast.literal_eval(unquote(text))["Module"] for text in texts] == [name] * 2


def test_a_shared_module_is_marked_at_each_call_under_its_first_path():
    shared = nn.Tanh()
    model = nn.Sequential(shared, shared)
    with mark_layers(model):
        names = [m["Module"] for m in markers_of(lambda: model(X)) if "Inputs" in m]
    assert names == ["top", "top.0", "top.0"]


def test_marking_twice_is_refused_and_changes_nothing():
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    markers = mark_layers(model[1], prefix="part")
    with pytest.raises(ValueError, match=r"top\.1 is already marked, as 'part'"):
        mark_layers(model)
    assert {m["Module"] for m in markers_of(lambda: model(X))} == {"part"}
    markers.remove()
    with mark_layers(model):
        markers.remove()
        assert len(markers_of(lambda: model(X))) == 6
        with pytest.raises(ValueError, match="already marked"):
            mark_layers(torch.compile(model, backend="fxsplit"))


def test_removal_leaves_the_users_hooks_and_nothing_else():
    model = OwnCall()
    untouched = pickle.dumps(model)
    earlier = model.register_forward_hook(lambda module, args, result: result + 1)
    with mark_layers(model):
        later = model.linear.register_forward_hook(lambda module, args, result: result * 0)
    assert model(X).eq(1).all()
    earlier.remove()
    later.remove()
    assert pickle.dumps(model) == untouched


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_marked_model_is_not_marked(clone):
    model = OwnCall()
    with mark_layers(model):
        twin = clone(model)
        assert b"fxsplit" not in pickle.dumps(model)
        assert markers_of(lambda: twin(X)) == []
        with mark_layers(twin):
            assert len(markers_of(lambda: twin(X))) == 4


def test_markers_keep_no_model_alive():
    model = OwnCall()
    markers = mark_layers(model)
    markers_of(lambda model=model: model(X))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    markers.remove()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_lazy_modules_and_nested_tensors_are_marked():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder, lazy = nn.TransformerEncoder(layer, 1).eval(), nn.LazyLinear(3)
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, True, True]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
    with mark_layers(encoder), mark_layers(lazy), torch.no_grad():
        seen = markers_of(lambda: encoder(x, src_key_padding_mask=padding))
        torch.testing.assert_close(encoder(x, src_key_padding_mask=padding), expected)
        assert markers_of(lambda: lazy(X))[0]["TrainableParams"]["weight"] == [3, 4]
    assert seen[1]["Inputs"] == [[2, -1, -1]]


def counted(model, **settings):
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op != "placeholder"])
        return graph.forward

    return torch.compile(model, backend=backend, **settings), graphs


@pytest.mark.parametrize("marked_first", [False, True])
@pytest.mark.parametrize(
    "make", [OwnCall, Breaks, lambda: nn.Sequential(OwnCall(), nn.Sequential(nn.Tanh()))]
)
def test_markers_cause_no_graph_break_and_no_recompile(make, marked_first):
    model = make()
    fast, unmarked = counted(model)
    expected = fast(X)
    torch.compiler.reset()
    fast, graphs = counted(model)
    if not marked_first:
        fast(X)
    for _ in range(2):
        with mark_layers(model), torch.profiler.profile():
            torch.testing.assert_close(fast(X), expected)
        with mark_layers(fast):
            fast(X)
        fast(X)
    assert graphs == unmarked


def test_a_module_with_hooks_of_its_own_and_a_block_compile_whole():
    model = nn.Sequential(OwnCall())
    model[0].register_forward_hook(lambda module, args, result: result + 1)

    def function(x):
        with mark_block("block", model, inputs=x) as block:
            block.result = model(x)
        return block.result

    fast, graphs = counted(function, fullgraph=True)
    with mark_layers(model), torch.profiler.profile():
        for _ in range(2):
            torch.testing.assert_close(fast(X), function(X))
    assert len(graphs) == 1


def test_a_layer_that_dynamo_leaves_to_eager_keeps_its_marker():
    class GivenUp(nn.Sequential):
        def forward(self, x):
            for layer in self:
                torch._dynamo.graph_break()
                x = layer(x)
            return x

    fast, _ = counted(model := GivenUp(nn.Linear(4, 4)))
    with mark_layers(model):
        assert markers_of(lambda: fast(X)) == markers_of(lambda: model(X)) != []


def piece_ranges(model, **options):
    fast = torch.compile(model, backend="fxsplit", options={"targets": ["eager"], **options})
    with torch.no_grad():
        fast(X)
    return [name for name in ranges_of(lambda: fast(X)) if name.startswith("_run_on")]


def test_a_pieces_range_is_in_torch_profiler_too():
    model = nn.Sequential(OwnCall(), nn.Tanh(), nn.Linear(4, 4))
    assert piece_ranges(model, exclude_ops=["aten.tanh"]) == [
        "_run_on_acc_0 [eager] 0.linear",
        "_run_on_cpu_1 [host] 1",
        "_run_on_acc_2 [eager] 2",
    ]


def test_a_long_list_of_modules_is_given_by_their_parents():
    def block():
        layers = nn.Sequential()
        for index in range(8):
            layers.add_module(f"a_layer_with_a_long_name_{index}", nn.Tanh())
        return layers

    assert piece_ranges(nn.Sequential(block(), block())) == ["_run_on_acc_0 [eager] 0, 1"]
