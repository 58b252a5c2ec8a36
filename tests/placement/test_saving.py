import json
import re

import pytest
import torch
from torch import nn

from fxsplit_backend.cli import main
from fxsplit_backend.cli.place import parse_devices
from fxsplit_backend.placement import Device, Placement, PlacementError, place

X = torch.zeros(2, 8)
DEVICES = [Device("left", "1MB"), Device("[red]<script>alert(1)</script>", "1MiB", 4)]


def model(width=8, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(8, width), activation(), nn.Linear(width, 8))


@pytest.fixture(scope="module")
def placement():
    return place(model(), (X,), DEVICES, latencies={"0": 2.0, "1": 0.5, "2": 3.0})


@pytest.fixture
def saved(placement, tmp_path):
    placement.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def test_the_table_shows_each_stage_and_what_to_expect(placement):
    text = str(placement)
    assert re.search(r"0 +left +\d +\d+ B of 976.6 KiB +0 B", text)
    assert DEVICES[1].name in text
    assert "2 ranks: latency 5.5 s, throughput 0.333 a second, slowest stage 1" in text


def test_the_page_draws_every_node_and_keeps_names_as_text(placement, tmp_path):
    placement.save(tmp_path / "new" / "plan.HTML")
    page = (tmp_path / "new" / "plan.HTML").read_text()
    assert all(f'"{name}"' in page for part in placement.partitions for name in part.nodes)
    assert "<script>alert" not in page


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_placement_loads_for_other_weights_of_the_same_model(placement, saved, encoding):
    saved.write_text(saved.read_text(), encoding=encoding, newline="\r\n")
    with torch.device("meta"):
        weightless = model()
    assert Placement.load(saved, weightless, (X,)).to_dict() == placement.to_dict()


@pytest.mark.parametrize(
    ("other", "x"), [(model(9), X), (model(8, nn.Tanh), X), (model(), torch.zeros(3, 8))]
)
def test_loading_for_another_model_is_refused(saved, other, x):
    with pytest.raises(PlacementError, match=r"plan\.json: it was made for another model"):
        Placement.load(saved, other, (x,))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(schema=2), "schema version 2, and this fxsplit reads 1"),
        (lambda d: d.pop("format"), "not a saved placement"),
        (lambda d: d.pop("devices"), "has no 'devices'"),
        (lambda d: d.update(partitions=3), "wrong type"),
        (lambda d: d["partitions"].pop(), "is in no partition"),
        (lambda d: d["partitions"][1]["nodes"].append("linear"), "in partitions 0 and 1"),
        (lambda d: d["devices"][0].update(available_mem_bytes=5), "bytes short"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(saved, edit, message):
    content = json.loads(saved.read_text())
    edit(content)
    saved.write_text(json.dumps(content))
    with pytest.raises(PlacementError, match=message):
        Placement.load(saved, model(), (X,))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["2x80GB"], [("device0", 80 * 10**9), ("device1", 80 * 10**9)]),
        (["80 GiB", "1", "MB"], [("device0", 80 * 2**30), ("device1", 10**6)]),
        (["gpu=2x1kB,cuda:3=2kB"], [("gpu0", 1000), ("gpu1", 1000), ("cuda:3", 2000)]),
    ],
)
def test_devices_are_read_as_people_type_them(words, expected):
    assert [(d.name, d.available_mem_bytes) for d in parse_devices(words)] == expected


def test_a_device_may_come_with_its_rates():
    (device,) = parse_devices(["80GB:300 TFLOPS:2TB/s"])
    assert (device.flops_per_sec, device.mem_bytes_per_sec) == (3e14, 2e12)


def test_the_command_places_saves_and_loads(tmp_path, capsys):
    command, path = ["place", f"{__file__}:model", "-i", "2x8"], str(tmp_path / "plan.json")
    assert main([*command, "--devices", "2x600 B", "-o", path]) == 0
    placed = capsys.readouterr().out
    assert "on 2 of 2 devices" in placed
    assert main([*command, "--load", path]) == 0
    assert capsys.readouterr().out == placed
    assert main([*command, "--device", "1,5GB"]) == 1
    assert "'1,5GB' is not a size" in capsys.readouterr().err
