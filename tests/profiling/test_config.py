import dataclasses
import os
from pathlib import Path

import pytest

from fxsplit_backend import FxsplitWarning
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.profiling import ProfilerConfig

DEFAULTS = {
    "profiler": None,
    "torch_profiler_dir": "",
    "torch_profiler_with_stack": True,
    "torch_profiler_use_gzip": True,
    "torch_profiler_dump_cuda_time_total": True,
    "torch_profiler_with_flops": False,
    "torch_profiler_record_shapes": False,
    "torch_profiler_with_memory": False,
    "ignore_frontend": False,
    "delay_iterations": 0,
    "max_iterations": 0,
}
FLAGS = [name for name, value in DEFAULTS.items() if isinstance(value, bool)]


def test_defaults():
    assert dataclasses.asdict(ProfilerConfig()) == DEFAULTS


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("traces", os.path.abspath("traces")),
        (Path("~/traces"), os.path.expanduser("~/traces")),
        ("C://traces", os.path.abspath("C://traces")),
        ("s3://bucket/traces", "s3://bucket/traces"),
        ("gs://bucket/traces", "gs://bucket/traces"),
    ],
)
def test_a_path_is_made_absolute_and_a_uri_is_kept(given, kept):
    assert ProfilerConfig(profiler="torch", torch_profiler_dir=given).torch_profiler_dir == kept


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"profiler": "torch"}, "torch_profiler_dir .* must be set"),
        ({"torch_profiler_dir": "x"}, "torch_profiler_dir is only applicable"),
        ({"profiler": "cuda", "torch_profiler_dir": "x"}, "only applicable"),
        ({"profiler": "nsight"}, "profiler: expected 'torch', 'cuda'"),
        ({"delay_iterations": -1}, "delay_iterations: .*negative"),
        ({"max_iterations": 1.5}, "max_iterations"),
        ({"max_iterations": True}, "max_iterations"),
        ({"ignore_frontend": "maybe"}, "ignore_frontend"),
        ({"ignore_frontend": []}, "ignore_frontend"),
        ({"max_iteration": 1}, "Did you mean 'max_iterations'"),
        ("torch", "a ProfilerConfig or a dict"),
    ],
)
def test_a_bad_option_names_its_field(fields, message):
    with pytest.raises(ValueError, match=message):
        parse_options({"profiler": fields})


@pytest.mark.parametrize("name", FLAGS)
def test_each_flag_has_a_variable_and_an_explicit_value_wins(monkeypatch, name):
    for word in ("1", "true", "True", "1\r", "0", "false", "False"):
        monkeypatch.setenv(f"FXSPLIT_{name.upper()}", word)
        value = word[0] in "1tT"
        assert getattr(ProfilerConfig(), name) is value
        assert getattr(ProfilerConfig(**{name: not value}), name) is not value


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_bad_variable_is_named_and_an_empty_one_is_unset(monkeypatch, name):
    monkeypatch.setenv(f"FXSPLIT_{name.upper()}", "-7")
    with pytest.raises(ValueError, match=f"FXSPLIT_{name.upper()}"):
        ProfilerConfig()
    monkeypatch.setenv(f"FXSPLIT_{name.upper()}", "")
    assert dataclasses.asdict(ProfilerConfig()) == DEFAULTS


def test_an_explicit_profiler_overrules_the_variables_and_their_folder(monkeypatch):
    monkeypatch.setenv("FXSPLIT_PROFILER", "torch")
    monkeypatch.setenv("FXSPLIT_TORCH_PROFILER_DIR", "memory://traces")
    assert ProfilerConfig().torch_profiler_dir == "memory://traces"
    assert dataclasses.asdict(ProfilerConfig(profiler=None)) == DEFAULTS


@pytest.mark.parametrize("limit", ["delay_iterations", "max_iterations"])
def test_a_limit_with_the_frontend_warns_of_the_overhead(limit):
    fields = {"profiler": "torch", "torch_profiler_dir": "x", limit: 1}
    with pytest.warns(FxsplitWarning, match="overhead"):
        ProfilerConfig(**fields)
    ProfilerConfig(**fields, ignore_frontend=True)
    ProfilerConfig(profiler="cuda", **{limit: 1})
