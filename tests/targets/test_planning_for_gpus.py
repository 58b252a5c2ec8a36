"""Both GPU targets plan on meta tensors, and say so clearly when asked to run with no GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fxsplit_backend as fxsplit
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.targets import CudaGraphs, CuDNN
from fxsplit_backend.targets.cudnn import device
from fxsplit_backend.targets.cudnn.frontend import check_version
from fxsplit_backend.targets.cudnn.pattern import Unfit
from fxsplit_backend.targets.registry import target_named, targets_for
from tests.targets.cudnn.cases import CASES, image, rand

aten = torch.ops.aten
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@torch.library.custom_op("planning::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("planning::unsafe", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)
unsafe.register_fake(torch.empty_like)


def on_meta(value):
    if isinstance(value, torch.Tensor):
        return value.new_empty_strided(value.shape, value.stride(), device="meta")
    return value.to("meta") if isinstance(value, nn.Module) else value


def plan(program, *args, targets=("cudnn", "cudagraphs")):
    with torch.no_grad():
        report = fxsplit.preview(
            on_meta(program), tuple(map(on_meta, args)), options={"targets": list(targets)}
        )
    (graph,) = report.to_dict()["graphs"]
    return graph


def targets_of(graph):
    return [piece["target"] for piece in graph["pieces"]]


def reasons(graph, target):
    return {r["op"]: r["reason"] for r in graph["refusals"] if r["target"] == target}


def test_a_convolution_and_relu_go_to_cudnn_and_the_rest_to_cudagraphs():
    loaded = set(sys.modules)
    graph = plan(
        lambda x, w: F.conv2d(x, w).relu().cumsum(1).sin(), image(1, 3, 8, 8), image(8, 3, 3, 3)
    )
    assert [(piece["target"], set(piece["ops"])) for piece in graph["pieces"]] == [
        ("cudnn", {"aten.convolution.default", "aten.relu.default"}),
        ("cudagraphs", {"aten.cumsum.default", "aten.sin.default"}),
    ]
    assert "cudnn" not in sys.modules.keys() - loaded


@pytest.mark.parametrize("name", ["bottleneck", "mlp", "causal attention in groups", "rms norm"])
def test_a_model_of_patterns_is_one_cudnn_piece(name):
    assert targets_of(plan(*CASES[name].make())) == ["cudnn"]


def test_channels_last_is_followed_through_a_model_whose_weights_are_not():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)).half()
    assert targets_of(plan(model, image(1, 8, 16, 16))) == ["cudnn", "cudagraphs", "cudnn"]


def test_a_resnet_leaves_cudnn_only_its_pooling():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32, 64], depths=[2, 1])
    model = transformers.ResNetModel(config).half().eval().to(memory_format=torch.channels_last)
    refused = reasons(plan(model, image(1, 3, 32, 32)), "cudnn")
    assert set(refused) == {"aten.max_pool2d_with_indices.default", "aten.mean.dim"}


def test_the_blocks_of_a_transformer_are_one_cudnn_piece():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}
    config = transformers.BertConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    encoder = transformers.BertModel(config).encoder.half().eval()
    assert targets_of(plan(encoder, rand(2, 4, 16))) == ["cudnn"]


def _twice(x, w):
    product = x @ w
    return product.relu(), product


def _attention(size, dtype=torch.float16, **settings):
    return (
        lambda q: F.scaled_dot_product_attention(q, q, q, **settings),
        rand(1, 2, 4, size).to(dtype),
    )


@pytest.mark.parametrize(
    ("make", "op", "reason"),
    [
        (lambda: (F.conv2d, rand(1, 8, 4, 4), rand(8, 8, 1, 1)), "convolution", "channels_last"),
        (lambda: (F.conv1d, rand(1, 8, 4), rand(8, 8, 1)), "convolution", "2-D or 3-D"),
        (
            lambda: (F.conv_transpose2d, image(1, 8, 4, 4), image(8, 8, 2, 2)),
            "convolution",
            "transposed",
        ),
        (lambda: (torch.mm, rand(4, 4).double(), rand(4, 4).double()), "mm", "float64"),
        (lambda: (torch.mm, rand(4, 0), rand(0, 4)), "mm", "empty"),
        (lambda: (torch.relu, rand(4)), "relu", "follows no convolution"),
        (lambda: (_twice, rand(4, 4), rand(4, 4)), "relu", "needed elsewhere"),
        (lambda: (lambda x, r: x @ x + r, rand(4, 4), rand(2, 4, 4)), "add", "broadcasts"),
        (lambda: (lambda x: x - x @ x, rand(4, 4)), "sub", "first operand"),
        (lambda: (lambda x: F.layer_norm(x, (4,)), rand(4, 4)), "native_layer_norm", "no weight"),
        (lambda: _attention(12), "bmm", "divisible by 8"),
        (lambda: _attention(8, torch.float32), "bmm", "float16 or bfloat16"),
    ],
)
def test_cudnn_refuses_with_a_reason_and_the_next_target_takes_it(make, op, reason):
    program, *args = make()
    graph = plan(lambda *args: program(*args), *args)
    (given,) = (why for name, why in reasons(graph, "cudnn").items() if f".{op}." in name)
    assert reason in given
    assert None not in targets_of(graph)


def test_cudagraphs_captures_both_sides_of_a_custom_operator_unless_it_is_vouched_for():
    def program(x):
        return opaque(x.sin()).cos()

    graph = plan(program, rand(4), targets=["cudagraphs"])
    assert targets_of(graph) == ["cudagraphs", None, "cudagraphs"]
    assert "capturable_ops" in reasons(graph, "cudagraphs")["planning.opaque.default"]
    vouching = CudaGraphs(capturable_ops=[opaque])
    assert targets_of(plan(program, rand(4), targets=[vouching])) == ["cudagraphs"]


@pytest.mark.parametrize("name", ["aten.addmm", "aten.linear", torch.ops.aten.addmm.default])
def test_cudagraphs_leaves_out_the_operators_that_the_user_names(name):
    graph = plan(
        lambda x: F.linear(x, x, x[0]).sin(), rand(4, 4), targets=[CudaGraphs(exclude_ops=[name])]
    )
    assert "exclude_ops" in reasons(graph, "cudagraphs")["aten.addmm.default"]
    assert targets_of(graph)[-1] == "cudagraphs"


def traced_on_cuda(program):
    """Fake tensors need no device, and unlike meta tensors they get through `nonzero`."""
    shapes = torch.fx.experimental.symbolic_shapes.ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        x, host = torch.empty(4, 4, device="cuda"), torch.empty(())
    return make_fx(program, tracing_mode="fake")(x, host)


@pytest.mark.parametrize(
    ("program", "refused"),
    [
        (
            lambda x, _: aten.sin(aten.nonzero(x)),
            {"nonzero": "synchronises", "sin": "data-dependent"},
        ),
        (lambda x, _: x.sum().item(), {"_local_scalar_dense": "synchronises"}),
        (lambda x, _: aten.index_put(x, [x > 0], x.sum()), {"index_put": "synchronises"}),
        (lambda x, _: aten.index_put(x, [x.argmax(0)], x.sum()), {}),
        (lambda x, _: aten._linalg_eigh(x), {"_linalg_eigh": "synchronises"}),
        (lambda x, host: x.sin() * host, {"mul": "CPU tensor"}),
        (lambda x, _: aten._to_copy(x, device="cpu"), {"_to_copy": "CPU tensor"}),
        (lambda x, _: unsafe(x), {"unsafe": "cudagraph_unsafe"}),
        (lambda x, _: aten.as_strided(x, (2,), (3,), 1), {"as_strided": "memory around"}),
        (lambda x, _: aten.native_dropout(x, 0.5, True), {}),
    ],
)
def test_cudagraphs_refuses_exactly_what_a_replay_cannot_repeat(program, refused):
    target, graph = CudaGraphs(), traced_on_cuda(program).graph
    given = {node.name: target.refusal(node) for node in graph.nodes if node.op == "call_function"}
    assert {name for name, reason in given.items() if reason} == refused.keys()
    assert all(words in given[name] for name, words in refused.items())


def test_attention_is_captured_though_its_unused_seed_is_on_the_cpu():
    def program(x, _):
        q = x.view(1, 1, 2, 8)
        return aten._scaled_dot_product_efficient_attention(q, q, q, None, False)[0]

    graph = traced_on_cuda(program).graph
    graph.eliminate_dead_code()
    (node,) = (node for node in graph.nodes if "attention" in node.name)
    node.meta["val"] = (*node.meta["val"][:2], torch.empty(()), torch.empty(()))
    assert CudaGraphs().refusal(node) is None


@without_gpu
@pytest.mark.parametrize("targets", [["cudagraphs"], ["cudnn"], ["eager", "cudnn"]])
def test_running_with_no_gpu_is_an_error_and_not_a_fallback(targets):
    fast = torch.compile(lambda x: (x @ x).relu(), backend="fxsplit", options={"targets": targets})
    with pytest.raises(Exception, match=f"the {targets[-1]} target needs an NVIDIA GPU"):
        fast(torch.randn(4, 4))


@pytest.mark.parametrize("name", ["cudagraphs", "cudnn"])
def test_the_description_says_that_the_target_is_unproven(name):
    assert "not yet run on a GPU" in target_named(name).describe()


@pytest.mark.parametrize(("version", "named"), [(8907, "8.9.7"), (91102, "9.11.2")])
def test_an_old_cudnn_is_an_error_that_names_both_versions(version, named):
    with pytest.raises(fxsplit.FxsplitError, match=rf"9\.12\.0 or newer.* has {named}"):
        check_version(version)
    check_version(91200)


@pytest.mark.parametrize(
    ("mode", "names"), [("default", ["inductor"]), ("reduce-overhead", ["cudagraphs", "inductor"])]
)
def test_on_a_gpu_the_mode_chooses_the_targets(mode, names):
    graph = traced_on_cuda(lambda x, _: x @ x)
    assert [t.name for t in targets_for(graph, "inference", parse_options(None, mode))] == names


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CuDNN(io_dtype="half"), "io_dtype must be one of torch.float16"),
        (lambda: CuDNN(compute_dtype=torch.float64), "compute_dtype must be"),
        (lambda: CuDNN(heuristics=["fallbak"]), "Did you mean 'FALLBACK'"),
        (lambda: CuDNN(heuristics=[]), "heuristics must list"),
        (lambda: CudaGraphs(max_shapes=0), "max_shapes must be"),
        (lambda: CudaGraphs(capturable_ops="aten.sinn"), "capturable_ops: there is no operator"),
        (lambda: CudaGraphs(inductor=False, config={"max_autotune": True}), "inductor is False"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_only_cudnns_own_refusal_is_remembered_as_one(monkeypatch):
    class NotSupported(Exception):
        pass

    def plan(*_):
        raise errors.pop(0)

    errors = [RuntimeError("Multiple libcudart libraries found"), NotSupported("no engine")]
    library = SimpleNamespace(cudnnGraphNotSupportedError=NotSupported)
    monkeypatch.setattr(device.frontend, "load", lambda: library)
    monkeypatch.setattr(device, "Plan", plan)
    monkeypatch.setattr(device, "notes_to_avoid", lambda graph: ())
    graph = object()
    with pytest.raises(RuntimeError, match="libcudart"):
        device.build(graph, torch.device("cuda"), ())
    for _ in range(2):
        with pytest.raises(Unfit, match="no engine"):
            device.build(graph, torch.device("cuda"), ())
