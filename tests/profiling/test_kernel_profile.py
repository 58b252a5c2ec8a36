import gzip
import inspect
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fxsplit_backend import Declined, FxsplitWarning, Target, record
from fxsplit_backend.cli import main
from fxsplit_backend.profiling import profile_modules
from fxsplit_backend.profiling.attribution import Kernel
from fxsplit_backend.profiling.perfetto import draw_kernels
from fxsplit_backend.targets.kernels import KernelTime

ENGINES = ["openvino", "onnxruntime"]


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act = nn.Conv2d(3, 16, 3), nn.ReLU()

    def forward(self, x):
        x = self.conv(x)
        return self.act(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = Stem(), nn.Linear(16, 4096)

    def forward(self, x):
        x = self.stem(x).mean((2, 3))
        return self.head(x)


def make():
    return Net().eval(), (torch.randn(2, 3, 16, 16),)


def line_of(text, kind):
    lines, first = inspect.getsourcelines(kind)
    return (
        f"test_kernel_profile.py:{first + next(i for i, line in enumerate(lines) if text in line)}"
    )


class Counted(Target):
    """A vendor's engine: it fuses all that it gets, and each row of its input takes 1 ms."""

    name = "counted"

    def refusal(self, node):
        return None

    def lower(self, region):
        return region.module

    def kernel_times(self, region, calls):
        nodes = tuple(node.name for node in region.module.graph.nodes)
        rows = next(len(x) for x in region.example_inputs if isinstance(x, torch.Tensor))
        return [KernelTime("all", nodes, rows * 1e-3), KernelTime("copy", (), rows * 0.25e-3)]


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engines_kernels_lead_to_modules_and_lines(engine):
    times = profile_modules(*make(), options={"targets": [engine]}, calls=3)
    (piece,) = times.report.to_dict()["graphs"][0]["pieces"]
    assert (piece["target"], piece["calls"]["engine"]) == (engine, 1)
    sources = {(path, kernel.source) for kernel in times.kernels for path in kernel.modules}
    assert sources >= {
        ("stem.conv", line_of("self.conv(x)", Stem)),
        ("head", line_of("self.head(x)", Net)),
        ("(model)", line_of(".mean(", Net)),
    }
    assert all(word in str(times) for word in ("stem", "conv", "head", "attributed"))


def test_a_kernel_too_quick_for_openvinos_counters_is_still_listed(monkeypatch):
    from fxsplit_backend.targets.openvino.session import OpenVinoSession

    read, means = OpenVinoSession._counters, iter([2e-6, 0.0])
    monkeypatch.setattr(
        OpenVinoSession, "_counters", lambda self: dict.fromkeys(read(self), next(means))
    )
    times = profile_modules(*make(), options={"targets": ["openvino"]}, calls=3)
    assert {kernel.seconds for kernel in times.kernels} == {0}
    assert all(word in str(times) for word in ("stem", "head", "(model)"))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_kernel_fused_from_several_modules_says_so(engine):
    block = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16))
    model, x = nn.Sequential(block).eval(), torch.randn(1, 16, 16, 16)
    times = profile_modules(model, x, options={"targets": [engine]}, calls=3)
    assert ("0.0", "0.1") in [kernel.modules for kernel in times.kernels]
    assert "0: 0 + 1 (fused)" in str(times)


def test_the_table_has_shares_and_the_engines_own_work():
    times = profile_modules(Stem(), torch.randn(4, 3, 8, 8), options={"targets": [Counted()]})
    assert times.attributed_share == pytest.approx(0.8)
    assert [" ".join(line.split()) for line in str(times).splitlines()[2:4]] == [
        f"4.000 80.0% conv + act (fused) {line_of('self.conv(x)', Stem)} all",
        "1.000 20.0% (no module) copy",
    ]
    assert "... and 1 more" in times.to_text(top=1)
    facts = times.report.to_dict()["attachments"][0]["node_facts"]["0"]
    assert facts["relu"]["engine time"] == "4.000 ms"


def test_a_kernel_named_for_its_last_operator_still_blames_the_convolution():
    class Terse(Counted):
        def kernel_times(self, region, calls):
            return [KernelTime("conv", ("relu",), 2e-3), KernelTime("reorder", ("relu",), 1e-3)]

    times = profile_modules(*make(), options={"targets": [Terse()]})
    assert [kernel.modules for kernel in times.kernels] == [
        ("stem.conv", "stem.act"),
        ("stem.act",),
    ]


def test_a_piece_counts_at_each_of_its_calls_with_that_calls_shapes():
    def step(x):
        torch._dynamo.graph_break()
        return x.sin()

    def model(*inputs):
        return [step(x) for x in inputs]

    inputs = [torch.ones(rows) for rows in (2, 3, 7, 7)]
    times = profile_modules(model, inputs, options={"targets": [Counted()]})
    assert [k.seconds for k in times.kernels if k.name == "all"] == [2e-3, 3e-3, 7e-3, 7e-3]


def test_pieces_without_counters_are_rows_too():
    options = {"targets": [Counted(), "eager"], "exclude_modules": ["head"], "nvtx": False}
    text = str(profile_modules(*make(), options=options))
    assert "_run_on_cpu_1 [host] head" in text
    assert "_run_on_acc_0" not in text
    assert "No piece ran" in str(profile_modules(*make(), options={"targets": ["eager"]}))


def test_a_call_that_the_engine_declines_gets_no_kernels():
    class Declines(Counted):
        def lower(self, region):
            def run(*inputs):
                raise Declined("it is shy")

            return run

    with pytest.warns(FxsplitWarning, match="shy"):
        times = profile_modules(*make(), options={"targets": [Declines()]})
    assert times.kernels == ()
    assert "_run_on_acc_0 [counted]" in str(times)


def test_profiling_does_not_use_up_the_models_compiles():
    model, args = make()
    with torch._dynamo.config.patch(recompile_limit=2), torch.no_grad():
        for _ in range(3):
            assert profile_modules(model, args, options={"targets": [Counted()]}).kernels
        with record() as report:
            torch.compile(model, backend="fxsplit", options={"targets": ["eager"]})(*args)
    assert len(report.to_dict()["graphs"]) == 1


PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map(".".join)
KERNELS = st.builds(
    lambda modules, seconds: Kernel("k", seconds, 0, "piece", (), tuple(modules), None),
    st.lists(PATHS, max_size=3, unique=True),
    st.floats(1e-5, 1e-3),
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.lists(KERNELS, min_size=1, max_size=6), min_size=1, max_size=3))
def test_slices_nest_and_each_kernel_lies_under_its_module(runs):
    call = {"cat": "user_annotation", "pid": 1, "dur": 3000.2}
    calls = [call | {"name": f"engine call {i}", "ts": 1e12 + i * 3000.3} for i in range(len(runs))]
    stack, drawn = [], 0
    for event in draw_kernels(calls, runs)[1:]:
        stack = [outer for outer in stack if outer["ts"] + outer["dur"] > event["ts"]]
        assert all(event["ts"] + event["dur"] <= outer["ts"] + outer["dur"] for outer in stack)
        if event["cat"] == "engine_kernel":
            modules = event["args"]["modules"]
            drawn += 1
            if len(modules) > 1:
                assert stack[-1]["name"].endswith("(fused)")
            else:
                assert tuple(outer["name"] for outer in stack[-1:]) == modules
        stack.append(event)
    assert drawn == sum(map(len, runs))


def test_one_command_gives_the_table_the_page_and_the_trace(tmp_path, capsys):
    page, trace = tmp_path / "page.html", tmp_path / "new" / "trace.json.gz"
    assert main(["profile", f"{__file__}:make", "-o", str(page), "--trace", str(trace)]) == 0
    for text in (capsys.readouterr().out, page.read_text()):
        assert "Slowest modules" in text
        assert line_of("self.conv(x)", Stem) in text
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    (piece,) = [e for e in events if e["name"].startswith("_run_on_acc_0 [openvino]")]
    modules = [e for e in events if e.get("cat") == "module"]
    assert {"stem", "head"} <= {event["name"] for event in modules}
    assert all(0 <= e["ts"] - piece["ts"] <= piece["dur"] - e["dur"] for e in modules)


@pytest.mark.parametrize("flags", [["--trace", "trace.txt"], ["--calls", "0"], ["-o", "x.pdf"]])
def test_a_bad_flag_is_refused_before_the_model_loads(flags, capsys):
    with pytest.raises(SystemExit):
        main(["profile", "no_such_module:make", *flags])
    assert flags[0] in capsys.readouterr().err
