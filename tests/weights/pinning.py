"""Frees pinned weights in every way, and reads them. A read of freed memory crashes.

python -m tests.weights.pinning FOLDER
"""

import contextlib
import os
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from fxsplit_backend._torch import memory
from fxsplit_backend.weights.binding import WeightBinding
from fxsplit_backend.weights.snapshot import Snapshot

#: So large that freeing it unmaps it.
COUNT = 9_000_000


def binding_of(*weights):
    snapshots = {i: Snapshot(weight) for i, weight in enumerate(weights)}
    return WeightBinding(snapshots, {}, weights, list(snapshots))


def is_mapped(address):
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").open())  # noqa: SIM115
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


def cloned_and_freed(weight):
    """The deleter travels to the clone."""
    clone = torch._lazy_clone(weight)
    weight.add_(1)
    del clone


def moves_and_weights(folder):
    safetensors.torch.save_file({"w": torch.ones(COUNT)}, folder / "safetensors")
    torch.save(torch.ones(COUNT), folder / "pickle")
    for move in (
        lambda w: w.untyped_storage().resize_(0),
        lambda w: w.resize_(COUNT + 1),
        lambda w: w.set_(),
        torch.Tensor.share_memory_,
        ForkingPickler.dumps,
        cloned_and_freed,
    ):
        yield move, torch.ones(COUNT)
    yield torch.Tensor.share_memory_, torch.from_numpy(np.ones(COUNT, np.float32))
    yield torch.Tensor.share_memory_, safetensors.torch.load_file(folder / "safetensors")["w"]
    yield torch.Tensor.share_memory_, torch.load(folder / "pickle", mmap=True)


def read_after(move, weight):
    """Two bindings share the storage, and another thread leaves the first pin first."""
    first, second, address = binding_of(weight), binding_of(weight), memory.address(weight)
    stack = contextlib.ExitStack()
    assert first.can_be_pinned and stack.enter_context(first.pinned())
    with second.pinned() as is_readable:
        move(weight)
        assert is_readable and memory.address(weight) != address
        (thread := threading.Thread(target=stack.close)).start()
        thread.join()
        assert second.frozen[0].sum() == COUNT
    assert not is_mapped(address)
    with first.pinned() as is_readable:
        assert not is_readable


def fork_with_a_pin():
    binding = binding_of(weight := torch.ones(COUNT))
    with binding.pinned():
        if not (child := os.fork()):
            with binding.pinned():
                weight.untyped_storage().resize_(0)
            is_right = binding.frozen[0][-1] == 1
    if not child:
        os._exit(0 if is_right and not is_mapped(memory.address(binding.frozen[0])) else 1)
    assert os.waitpid(child, 0)[1] == 0 and weight.sum() == COUNT


if __name__ == "__main__":
    for case in moves_and_weights(Path(sys.argv[1])):
        read_after(*case)
    fork_with_a_pin()
    held_at_exit = binding_of(last := torch.ones(COUNT)).pinned()
    assert held_at_exit.__enter__()
