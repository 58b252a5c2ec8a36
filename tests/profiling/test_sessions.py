import gzip
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
from torch import nn

from fxsplit_backend import FxsplitError, FxsplitWarning, record
from fxsplit_backend.profiling import ProfilerConfig, mark_layers

X = torch.ones(2, 4)


class TwoGraphs(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()


def compiled(model, **options):
    return torch.compile(model, backend="fxsplit", options={"targets": ["eager"], **options})


def fields(folder, **more):
    quick = {"torch_profiler_with_stack": False, "torch_profiler_dump_cuda_time_total": False}
    return {"profiler": "torch", "torch_profiler_dir": folder, **quick, **more}


def limited(folder, delay, limit, **more):
    return fields(
        folder, delay_iterations=delay, max_iterations=limit, ignore_frontend=True, **more
    )


def events(folder):
    (path,) = folder.glob("*.pt.trace.json.gz")
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def counts(folder):
    return Counter(event["name"] for event in events(folder))


@pytest.mark.parametrize("form", ["dict", "object", "variables", "block"])
def test_iterations_are_calls_of_the_model_however_many_graphs_it_has(tmp_path, monkeypatch, form):
    settings = limited(tmp_path, 2, 3, torch_profiler_record_shapes=True)
    config = ProfilerConfig(**settings)
    if form == "variables":
        for name, value in settings.items():
            monkeypatch.setenv(f"FXSPLIT_{name.upper()}", str(value))
    options = {"dict": {"profiler": settings}, "object": {"profiler": config}}.get(form, {})
    fast = compiled(TwoGraphs(), **options)
    if form == "block":
        fast(X)
        config.start()
    for call in range(1, 8):
        fast(torch.ones(8 if call < 3 else call, 4))
        assert len(list(tmp_path.iterdir())) == (call >= 5)
    config.stop()
    ranges = [e for e in events(tmp_path) if e["name"].startswith("_run_on_acc_0")]
    assert len(ranges) == 6
    sines = [e["args"]["Input Dims"][0] for e in events(tmp_path) if e["name"] == "aten::sin"]
    assert {batch for batch, _ in sines if batch} >= {3, 4, 5}
    assert not {batch for batch, _ in sines} & {6, 7, 8}


def test_a_graph_that_runs_many_times_in_a_call_and_a_call_that_raises_count_once(tmp_path):
    inner = TwoGraphs()

    def model(x, fail):
        for _ in range(3):
            x = inner(x)
        if fail:
            raise ArithmeticError
        return x

    fast = compiled(model, profiler=limited(tmp_path, 1, 2))
    fast(X, False)
    fast(X, False)
    with pytest.raises(ArithmeticError):
        fast(X, True)
    assert counts(tmp_path)["aten::cos"] == 6


def test_a_backward_pass_is_recorded_and_is_no_iteration(tmp_path):
    fast = compiled(torch.sin, profiler=limited(tmp_path, 1, 2))
    for _ in range(4):
        fast(torch.ones(2, requires_grad=True)).sum().backward()
    assert (counts(tmp_path)["aten::sin"], counts(tmp_path)["aten::cos"]) == (2, 1)


def test_calls_from_any_thread_are_recorded(tmp_path):
    fast = compiled(TwoGraphs(), profiler=limited(tmp_path, 1, 6))
    fast(X)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fast, [X] * 6))
    assert counts(tmp_path)["aten::cos"] == 6


def test_memory_is_recorded_for_the_thread_that_began_and_others_do_not_count(tmp_path):
    fast = compiled(TwoGraphs(), profiler=limited(tmp_path, 1, 2, torch_profiler_with_memory=True))
    fast(X)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fast, X).result()
        fast(X)
        pool.submit(fast, X).result()
    assert counts(tmp_path)["aten::cos"] == 2
    assert counts(tmp_path)["[memory]"]


@pytest.mark.filterwarnings("ignore:.*overhead")
def test_eager_code_counts_marked_calls_and_iteration_blocks(tmp_path):
    model = nn.Sequential(TwoGraphs(), TwoGraphs())
    config = ProfilerConfig(**fields(tmp_path, delay_iterations=1, max_iterations=2))
    with mark_layers(model), config:
        model(X)
        with config.iteration():
            model(model(X))
        model(X)
        model(X)
    assert counts(tmp_path)["aten::cos"] == 6


@pytest.mark.parametrize("ignore_frontend", [False, True])
def test_ignore_frontend_leaves_out_what_runs_between_graphs(tmp_path, ignore_frontend):
    fast = compiled(TwoGraphs(), verify=False)  # A check would run the piece once more.
    fast(X)
    with ProfilerConfig("torch", tmp_path, ignore_frontend=ignore_frontend):
        fast(fast(X).tanh())
    (summary,) = tmp_path.glob("*.summary.txt")
    assert counts(tmp_path)["aten::cos"] == 2
    if ignore_frontend:  # Otherwise there may be more rows than the summary shows.
        assert "aten::cos" in summary.read_text() and "aten::tanh" not in summary.read_text()
    assert any("tanh" in name for name in counts(tmp_path)) != ignore_frontend
    assert any(event.get("cat") == "python_function" for event in events(tmp_path))


@pytest.mark.parametrize("on", [False, True])
def test_each_setting_reaches_the_trace(tmp_path, on):
    names = "with_stack with_flops use_gzip dump_cuda_time_total record_shapes with_memory"
    settings = {f"torch_profiler_{name}": on for name in names.split()}
    with ProfilerConfig("torch", tmp_path, **settings):
        torch.mm(X, X.T)
    (path,) = tmp_path.glob("*.json*")
    text = (gzip.decompress(path.read_bytes()) if on else path.read_bytes()).decode()
    assert "aten::mm" in [event["name"] for event in json.loads(text)["traceEvents"]]
    assert [word in text for word in ("python_function", "Input Dims", "[memory]")] == [on] * 3
    assert ["FLOPs" in summary.read_text() for summary in tmp_path.glob("*.txt")] == [True] * on


def test_a_uri_is_written_through_fsspec_and_no_session_overwrites_another(tmp_path):
    uri = f"memory://{tmp_path.name}/traces"
    config = ProfilerConfig(**fields(uri))
    for _ in range(2):
        with pytest.raises(ArithmeticError), config:
            X.tanh()
            raise ArithmeticError
    files = fsspec.open_files(f"{uri}/*", compression="gzip")
    with files as opened:
        assert [b"aten::tanh" in file.read() for file in opened] == [True, True]


def test_the_config_changes_no_graph(tmp_path):
    reports = []
    for options in ({}, {"profiler": fields(tmp_path)}):
        with record() as report:
            compiled(TwoGraphs(), **options)(X)
        reports.append([[p["ops"] for p in g["pieces"]] for g in report.to_dict()["graphs"]])
        torch.compiler.reset()
    assert reports[0] == reports[1]
    assert counts(tmp_path)["aten::cos"]


def test_a_session_around_a_compiled_model_recompiles_nothing(tmp_path):
    fast = compiled(TwoGraphs())
    fast(X)
    with ProfilerConfig(**fields(tmp_path)), torch.compiler.set_stance("fail_on_recompile"):
        fast(X)
    assert counts(tmp_path)["aten::cos"] == 1


def test_a_dict_warns_of_the_overhead_once_for_all_graphs(tmp_path):
    with pytest.warns(FxsplitWarning, match="overhead") as seen:
        compiled(TwoGraphs(), profiler=fields(tmp_path, max_iterations=1))(X)
    assert sum(warning.category is FxsplitWarning for warning in seen) == 1


def test_an_explicit_choice_wins_over_the_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("FXSPLIT_PROFILER", "torch")
    monkeypatch.setenv("FXSPLIT_TORCH_PROFILER_DIR", str(tmp_path / "variable"))
    with ProfilerConfig(**fields(tmp_path / "block")):
        compiled(TwoGraphs())(X)
    compiled(torch.tanh, profiler=None)(X)
    torch.compiler.reset()
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["block"]


@pytest.mark.parametrize("folder", ["file/traces", "no-such-store://traces"])
def test_a_folder_that_cannot_be_written_is_an_error_at_the_start(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    settings = limited(folder, 5, 1)
    with pytest.raises(FxsplitError, match=f"{folder} cannot be written"):
        ProfilerConfig(**settings).start()
    with pytest.raises(RuntimeError, match="cannot be written"):
        compiled(TwoGraphs(), profiler=settings)(X)


def test_a_folder_lost_during_the_run_does_not_cost_the_call_its_result(tmp_path):
    folder = tmp_path / "traces"
    fast = compiled(torch.sin, profiler=limited(folder, 1, 1))
    fast(X)
    folder.rmdir()
    folder.touch()
    with pytest.warns(FxsplitWarning, match="cannot be written"):
        assert torch.equal(fast(X), X.sin())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_with_no_gpu_is_an_error():
    with pytest.raises(FxsplitError, match="needs a GPU"):
        ProfilerConfig(profiler="cuda", delay_iterations=3).start()


def test_a_delay_that_is_never_reached_is_not_silent(tmp_path):
    expected = pytest.warns(FxsplitWarning, match="Nothing was profiled.* ended after 1")
    with expected, ProfilerConfig(**limited(tmp_path, 2, 0)):
        compiled(TwoGraphs())(X)


def test_a_profiler_of_the_users_own_is_left_running(tmp_path):
    with torch.profiler.profile() as profile:
        with pytest.raises(FxsplitError, match="already recording"):
            ProfilerConfig(**fields(tmp_path)).start()
        with pytest.warns(FxsplitWarning, match="already recording"):
            compiled(torch.sin, profiler=fields(tmp_path))(X)
        X.tanh()
    assert "aten::tanh" in [event.name for event in profile.events()]


SERVER = """
import multiprocessing, torch
fast = torch.compile(lambda x: x.cos(), backend="fxsplit", options={"targets": ["eager"]})
def serve(calls):
    for _ in range(calls):
        fast(torch.ones(2))
serve(2)
for calls in (3, 4):
    worker = multiprocessing.get_context("fork").Process(target=serve, args=(calls,))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
"""


def test_each_process_of_an_unedited_program_writes_its_own_trace_at_exit(tmp_path):
    variables = {
        "FXSPLIT_PROFILER": "torch",
        "FXSPLIT_TORCH_PROFILER_DIR": str(tmp_path),
        "FXSPLIT_DELAY_ITERATIONS": "1",
    }
    subprocess.run([sys.executable, "-c", SERVER], env=os.environ | variables, check=True)
    traces = [gzip.decompress(path.read_bytes()) for path in tmp_path.glob("*.json.gz")]
    names = [[event["name"] for event in json.loads(trace)["traceEvents"]] for trace in traces]
    assert sorted(trace.count("aten::cos") for trace in names) == [1, 2, 3]
