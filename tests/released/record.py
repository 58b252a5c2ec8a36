"""Records a release: its public interface, and a file of each kind that its users store.

With a checkout of that release on PYTHONPATH: `python -P tests/released/record.py FOLDER`.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import shutil
import struct
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import xxhash
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import cli
from fxsplit_backend.options import Options
from fxsplit_backend.placement import Device, place
from fxsplit_backend.profiling import ProfilerConfig
from fxsplit_backend.targets import OnnxRuntime, OpenVINO
from fxsplit_backend.testing.sweep import __main__ as sweep

X = torch.linspace(-1, 1, 16).view(2, 8)

_PACKAGES = ("", ".targets", ".profiling", ".placement", ".testing", ".cli")
#: Classes that public functions return, or that the docs name.
_OTHER_CLASSES = (
    "placement.pipeline.Pipeline",
    "profiling.markers.LayerMarkers",
    "profiling.module_times.ModuleTimes",
    "targets.kernels.KernelTime",
    "plan.Refusal",
)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).eval()


class Encoder(nn.Module):
    """Its layers gain from int8, and a call takes two graphs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
        self.head = nn.Linear(64, 96)
        self.eval()

    def forward(self, x):
        hidden = self.layers(x)
        torch._dynamo.graph_break()
        return self.head(hidden.tanh())


def inputs(seed):
    spread = torch.linspace(0.2, 3, 64)
    return torch.randn(256, 64, generator=torch.Generator().manual_seed(seed)) * spread


def mix_in(report):
    """Each layer's recipe, and the number of calls that calibrated it."""
    notes = [piece["notes"] for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    return {
        row["layer"]: [row["precision"], note["precision"]["calls_calibrated"]]
        for note in notes
        for row in note["layers"]
    }


def layer(x, weight):
    return (x @ weight).tanh()


def interface():
    """`names` has the parameters of each public function, class and method, or None."""
    public = {}
    for package in _PACKAGES:
        module = importlib.import_module(f"fxsplit_backend{package}")
        public |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for path in _OTHER_CLASSES:
        module, _, name = f"fxsplit_backend.{path}".rpartition(".")
        public[f"{module}.{name}"] = getattr(importlib.import_module(module), name)
    for path, thing in list(public.items()):
        public |= {f"{path}.{name}": member for name, member in _members(thing).items()}
    return {
        "names": {path: _parameters(thing) for path, thing in sorted(public.items())},
        "options": {field.name: _default(field.default) for field in dataclasses.fields(Options)},
        "flags": _flags(cli.main) | _flags(sweep.main),
    }


def _members(thing):
    """Without the tests of the suite, and what the engines' classes add for fxsplit's own use."""
    if not inspect.isclass(thing):
        return {}
    owners = [fxsplit.Target] if issubclass(thing, fxsplit.Target) else thing.__mro__
    ours = [owner for owner in owners if owner.__module__.startswith("fxsplit_backend")]
    names = {name for owner in ours for name in (*vars(owner), *inspect.get_annotations(owner))}
    hidden = ("_", "test_", "pytest_", "network")
    return {name: getattr(thing, name, None) for name in names if not name.startswith(hidden)}


def _parameters(thing):
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return None
    parameters = inspect.signature(thing).parameters.values()
    return [f"{p.kind.name} {p.name}{_default(p.default)}" for p in parameters]


def _default(value):
    if value is inspect.Parameter.empty:
        return ""
    return "=..." if " at 0x" in repr(value) else f"={value!r}"


def _flags(main):
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with contextlib.suppress(SystemExit):
            main([])
    found, parsers = {}, [parse.call_args.args[0]]
    for parser in parsers:
        found[parser.prog] = []
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                parsers += action.choices.values()
            else:
                found[parser.prog] += action.option_strings or [action.dest]
    return found


def tuned(cache_dir):
    """A call that is autotuned as on the machine, and with the versions, that recorded it."""
    options = {"targets": ["openvino", "onnxruntime"], "require_full": True, "autotune": True}
    fast = torch.compile(model(), backend="fxsplit", options={**options, "cache_dir": cache_dir})
    with (
        mock.patch("fxsplit_backend.files.cache._machine", lambda: "a machine"),
        mock.patch("torch.__version__", torch.torch_version.TorchVersion("2.13.0")),
        mock.patch.object(OpenVINO, "describe", lambda self: "a version"),
        mock.patch.object(OnnxRuntime, "describe", lambda self: "a version"),
        fxsplit.record() as report,
    ):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return fast(X), report
        finally:
            torch.set_num_threads(threads)


def _write_report(folder):
    options = {"exclude_ops": "aten.tanh", "cache_dir": None}
    with fxsplit.record() as report:
        torch.compile(model(), backend="fxsplit", options=options)(X)
    report.save(path := folder / "report.json")
    path.write_text(path.read_text().replace(str(Path(torch.__file__).parent), "torch"))


def _write_tuning_result(folder):
    def slowly(self, region, lower=OpenVINO.lower):
        engine = lower(self, region)
        return lambda *args: time.sleep(0.01) or engine(*args)

    with tempfile.TemporaryDirectory() as cache, mock.patch.object(OpenVINO, "lower", slowly):
        tuned(cache)
        [entry] = [p for p in Path(cache).iterdir() if p.read_bytes().startswith(b'{"format"')]
        shutil.copy(entry, folder)


def _write_compiled_model(folder):
    targets = [OpenVINO(config={"INFERENCE_NUM_THREADS": 1}), OnnxRuntime()]
    options = {"targets": targets, "profiler": ProfilerConfig(profiler=None)}
    torch.save(torch.compile(model(), backend="fxsplit", options=options), folder / "compiled.pt")


@contextlib.contextmanager
def wrong_tanh():
    """Plants a fault in the OpenVINO target."""

    def wrongly(self, region, lower=OpenVINO.lower):
        off = "aten.tanh" in region.module.code
        engine = lower(self, region)
        return lambda *args: [result + off for result in engine(*args)]

    with mock.patch.object(OpenVINO, "lower", wrongly):
        yield


def _write_script(folder):
    with wrong_tanh(), warnings.catch_warnings(action="ignore"):
        torch.compile(model(), backend="fxsplit", options={"repro_dir": folder})(X)


def _without_paths(contents):
    """Each folder of this machine becomes as many letters, so that no offset changes."""
    homes = [Path(module.__file__).parents[1] for module in (torch, fxsplit)]
    homes += [Path(__file__).parents[2], Path(sys.base_prefix, "lib")]
    homes.append(Path(*Path(__file__).parents[2].parts[-2:]))  # As Dynamo's guards shorten it.
    for home in sorted((str(home).encode() for home in homes), key=len, reverse=True):
        contents = contents.replace(home, b"/".ljust(len(home), b"x"))
    return contents


def _save(thing, path):
    fxsplit.save(thing, path)
    contents = _without_paths(path.read_bytes())
    checksum = struct.pack("<Q", xxhash.xxh3_64_intdigest(contents[36:]))
    path.write_bytes(contents[:28] + checksum + contents[36:])


def _write_saved_model(folder):
    options = {"targets": ["onnxruntime"], "on_miss": "raise", "cache_dir": None}
    with fxsplit.warm_up():
        (fast := fxsplit.accelerate(model(), options))(X)
    _save(fast, folder / "float32.model")


def _write_quantized_model(folder):
    with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings(action="ignore"):
        with mock.patch("platformdirs.user_cache_path", lambda name: Path(cache)):
            fast = fxsplit.accelerate(Encoder(), {"precision": "int8", "on_miss": "raise"})
        with fxsplit.warm_up():
            for seed in range(4):
                fast(inputs(seed))
        with fxsplit.record() as report:
            fast(inputs(0))
        _save(fast, folder / "int8.model")
        entries = [path.read_bytes() for path in Path(cache).iterdir()]
    (folder / "calibration.entry").write_bytes(max((e for e in entries if e[:2] == b"PK"), key=len))
    (folder / "mix.json").write_text(json.dumps(mix_in(report), indent=1) + "\n")


def _write_precompiled(folder):
    options = {"targets": ["onnxruntime"], "cache_dir": None}
    fast = torch.compile(layer, backend="fxsplit", fullgraph=True, dynamic=True, options=options)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        function = fast.aot_compile(((X, torch.eye(8)), {}))
        function(X, torch.eye(8))
        function.save_compiled_function(path := folder / "precompiled.pt")
    path.write_bytes(_without_paths(path.read_bytes()))


@torch.no_grad()
def main(folder):
    folder.mkdir(parents=True)
    python = "{}.{}".format(*sys.version_info)
    described = {"torch": str(torch.__version__), "python": python, **interface()}
    (folder / "interface.json").write_text(json.dumps(described, indent=1) + "\n")
    devices = [Device("left", "1MB"), Device("right", "1MB")]
    latencies = {"0": 2.0, "1": 0.5, "2": 3.0}
    place(model(), (X,), devices, latencies=latencies).save(folder / "placement.json")
    writers = [_write_report, _write_tuning_result, _write_compiled_model, _write_script]
    for write in [*writers, _write_saved_model, _write_quantized_model, _write_precompiled]:
        torch.compiler.reset()
        write(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
