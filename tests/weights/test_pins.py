"""A pin keeps frozen weights readable, and the program notices nothing of it."""

import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from fxsplit_backend._torch import marks, memory, pins
from fxsplit_backend.weights import exposure
from tests.weights import pinning
from tests.weights.pinning import binding_of


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_pinned_weights_stay_readable_and_are_freed_afterwards(tmp_path):
    command = [sys.executable, "-m", pinning.__name__, tmp_path]
    root = Path(__file__).parents[2]
    child = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0 and "Exception ignored" not in child.stderr, child.stderr[-3000:]


def mapped(folder):
    safetensors.torch.save_file({"w": torch.ones(4)}, folder / "weights")
    return safetensors.torch.load_file(folder / "weights")["w"]


WEIGHTS = {
    "own": lambda folder: torch.ones(4),
    "empty": lambda folder: torch.ones(0),
    "numpy": lambda folder: torch.from_numpy(np.ones(4)),
    "buffer": lambda folder: torch.frombuffer(bytearray(16), dtype=torch.float32),
    "mapped": mapped,
}


@pytest.mark.parametrize("make", WEIGHTS.values(), ids=WEIGHTS)
def test_a_pin_changes_nothing_that_the_program_or_the_watch_sees(make, tmp_path):
    def seen():
        storage = weight.untyped_storage()
        mark = marks.mark_of(storage)
        return (
            (memory.extent(storage), storage.resizable(), storage.is_shared()),
            (exposure.holders(weight), exposure.foreign_memory(weight), exposure.aliased([weight])),
            mark and (mark.is_on(), mark.epoch),
        )

    binding = binding_of(weight := make(tmp_path))
    before, words = seen(), list(memory.data_pointer(weight.untyped_storage()))
    with binding.pinned() as outer, binding.pinned() as inner:
        assert outer and inner and seen() == before
    assert seen() == before and list(memory.data_pointer(weight.untyped_storage())) == words
    with binding.pinned():
        assert torch.equal(weight.add_(1), binding.frozen[0])


def test_a_weight_that_is_dropped_while_pinned_is_freed_with_the_pin():
    array = np.ones(4)
    binding, alive = binding_of(weight := torch.from_numpy(array)), weakref.ref(array)
    with binding.pinned():
        del weight, array
        assert alive() is not None
    assert alive() is None
    with binding.pinned() as is_readable:
        assert not is_readable


def test_a_lazy_clone_of_a_pinned_weight_outlives_the_pin():
    binding, keepers = binding_of(weight := torch.ones(4)), len(pins._keepers)
    with binding.pinned():
        clone = torch._lazy_clone(weight)
    weight.add_(1)
    assert clone.add_(2).tolist() == [3] * 4 and weight.tolist() == [2] * 4
    del clone
    assert len(pins._keepers) == keepers


@pytest.mark.parametrize("make", [torch.Tensor.share_memory_, torch._lazy_clone])
def test_memory_that_torch_knows_by_its_deleter_cannot_be_pinned(make):
    weights = torch.ones(4), make(torch.ones(4))
    binding = binding_of(*weights)
    with binding.pinned() as is_readable:
        assert not is_readable and not binding.can_be_pinned


def test_neither_another_device_nor_an_unknown_layout_can_be_pinned(monkeypatch):
    assert not pins.can_pin(torch.UntypedStorage(4, device="meta"))
    monkeypatch.setattr(pins, "_layout", lambda: None)
    assert not binding_of(_weight := torch.ones(4)).can_be_pinned
