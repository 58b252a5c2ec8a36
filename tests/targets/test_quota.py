"""Threads follow a CPU quota, which these tests write into a temporary folder."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fxsplit_backend._torch.threads import on_one_thread
from fxsplit_backend.files import cgroups
from fxsplit_backend.targets import threads
from fxsplit_backend.targets.onnxruntime.engine import session_options
from fxsplit_backend.targets.openvino.engine import settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Writes the process's groups, and files below the mounts "v 2" and "v1"."""

    def write(groups, files, root="/"):
        mounts = [
            "21 1 8:1 / / rw - ext4 /dev/sda1 rw",
            rf"30 21 0:26 {root} {tmp_path}/v\0402 rw shared:4 - cgroup2 cgroup2 rw",
            f"31 21 0:27 {root} {tmp_path}/v1 rw - cgroup cgroup rw,cpu,cpuacct",
        ]
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(mounts), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    for variable in threads._VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    threads._limit.cache_clear()
    yield write
    threads._limit.cache_clear()


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("groups", "root", "files", "quota"),
    [
        ("0::/", "/", {"v 2/cpu.max": "150000 100000"}, 1.5),
        ("0::/", "/", {"v 2/cpu.max": "max 100000"}, None),
        ("0::/", "/", {"v 2/cpu.max": "100 0"}, None),
        ("0::/", "/", {}, None),
        ("0::/a/b", "/", {"v 2/a/cpu.max": "2 1", "v 2/a/b/cpu.max": "4 1"}, 2),
        ("0::/a/b", "/", {"v 2/a/cpu.max": "4 1", "v 2/a/b/cpu.max": "3 1"}, 3),
        ("0::/a", "/", {"v 2/b/cpu.max": "1 1", "v 2/a/b/cpu.max": "1 1"}, None),
        ("0::/../a", "/", {"v 2/cpu.max": "1 1"}, None),
        ("2:cpu,cpuacct:/a\n1:cpuset:/b\n0::/", "/", v1("v1/a", 100000) | v1("v1/b", 1), 2),
        ("2:cpu:/a", "/", v1("v1/a", -1), None),
        ("2:cpu:/a/b", "/", v1("v1/a", 25000) | v1("v1/a/b", -1), 0.5),
        ("2:cpu:/docker/id", "/docker/id", v1("v1", 150000), 3),
    ],
)
def test_the_tightest_quota_of_a_group_and_its_parents_counts(
    container, groups, root, files, quota
):
    container(groups, files, root)
    assert cgroups.cpu_quota() == quota


@pytest.mark.parametrize(("tenths", "count"), [(1, 1), (14, 1), (15, 2), (25, 3), (640, 8)])
def test_the_count_is_the_nearest_to_the_quota(container, monkeypatch, tenths, count):
    container("0::/", {"v 2/cpu.max": f"{tenths} 10"})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(threads, "is_count_set", lambda: False)
    assert threads.engine_threads() == count


@pytest.mark.parametrize("variable", [None, *threads._VARIABLES])
def test_a_call_is_not_wrapped_without_a_quota_or_with_a_variable(container, monkeypatch, variable):
    if variable:
        container("0::/", {"v 2/cpu.max": "1 1"})
        monkeypatch.setenv(variable, "2")
    assert threads.within_quota(len) is len


def test_an_engines_count_is_the_same_in_whichever_thread_builds_it():
    usual = torch.get_num_threads()
    with ThreadPoolExecutor(1) as builder:
        builder.submit(torch.get_num_threads).result()  # It keeps this count from now on.
        torch.set_num_threads(usual + 1)
        try:
            assert builder.submit(threads.engine_threads).result() == usual + 1
            assert on_one_thread(threads.engine_threads) == usual + 1
        finally:
            torch.set_num_threads(usual)


SERVES = """
import json, pathlib, sys, torch, fxsplit_backend as fxsplit
from concurrent.futures import ThreadPoolExecutor
from fxsplit_backend.files import cgroups
from fxsplit_backend.targets import OnnxRuntime, OpenVINO

cgroups._PROCESS, seen = pathlib.Path(sys.argv[1]), {"default": torch.get_num_threads()}

@torch.library.custom_op("test::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    seen[stage]["host"] = torch.get_num_threads()
    seen[stage]["other"] = ThreadPoolExecutor(1).submit(torch.get_num_threads).result()
    return x.clone()

note.register_fake(torch.empty_like)

def noting(kind, count_of):
    class Noting(kind):
        def refusal(self, node):
            return None if ("sin" if kind is OpenVINO else "cos") in str(node.target) else "no"

        def lower(self, region):
            function = super().lower(region)
            seen[stage][self.name] = count_of(function.session)
            return function

    return Noting()

targets = [
    noting(OpenVINO, lambda s: s._compiled.get_property("INFERENCE_NUM_THREADS")),
    noting(OnnxRuntime, lambda s: s._session.get_session_options().intra_op_num_threads),
]
for stage in ("quota", "set"):
    seen[stage] = {}
    options = {"targets": targets, "cache_dir": None, "on_error": "raise"}
    torch.compile(lambda x: note(x.sin()).cos(), backend="fxsplit", options=options)(torch.ones(4))
    seen[stage]["after"] = torch.get_num_threads()
    torch.set_num_threads(seen["default"] + 1)
print(json.dumps(seen))
"""


def test_engines_and_host_pieces_follow_the_quota_until_the_user_sets_a_number(container, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs more cores than the quota")
    container("0::/", {"v 2/cpu.max": "100000 100000"})
    command, root = [sys.executable, "-c", SERVES, tmp_path], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    default, limited = seen["default"], {"openvino": 1, "onnxruntime": 1, "host": 1}
    assert seen["quota"] == {**limited, "other": default, "after": default}
    assert seen["set"].pop("openvino") >= min(default, 2)  # It takes no more than it finds cores.
    assert seen["set"] == dict.fromkeys(["onnxruntime", "host", "other", "after"], default + 1)


def test_an_engines_own_config_goes_over_the_quota(container):
    container("0::/", {"v 2/cpu.max": "1 1"})
    assert settings("CPU", {"INFERENCE_NUM_THREADS": 5})["INFERENCE_NUM_THREADS"] == 5
    assert session_options({"intra_op_num_threads": 5}, fixed_shapes=True).intra_op_num_threads == 5
