"""Warm-up, capture and replay: the only part of the target that touches the device."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fxsplit_backend._torch import cuda
from fxsplit_backend._torch.cuda import fresh_cublas_workspaces, stop_allocating_to
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.targets.cudagraphs.staging import Staging, owned


class _Pool:
    """The memory that all the graphs on one device share.

    One graph's results may lie where another keeps its intermediate values. They can be replayed
    in any order all the same, because each takes its turn, and copies its results out within it.
    """

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        # The allocator reuses a block only on the stream that first had it.
        self.stream = torch.cuda.Stream(device)
        self._device = device
        self._lock = threading.RLock()
        self._last, self._finished = torch.cuda.current_stream(device), torch.cuda.Event()
        # A pool lives as long as one of its graphs does.
        self._anchor = self.capture(lambda: torch.zeros(1, device=device))

    def capture(self, function: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the caller's stream, which `graph` does not after a failure.
        with (
            torch.cuda.stream(self.stream),
            fresh_cublas_workspaces(),
            torch.cuda.graph(graph, self.handle, self.stream, capture_error_mode="thread_local"),
        ):
            results = function()
        return graph, results

    def __enter__(self) -> None:
        """A turn. Its work comes after the last turn's, whichever stream and thread that had."""
        stream = cuda.current_stream(self._device)
        self._lock.acquire()
        if stream != self._last.cuda_stream:
            self._last = torch.cuda.current_stream(self._device)
            self._last.wait_event(self._finished)

    def __exit__(self, *_exception: object) -> None:
        try:
            self._finished.record(self._last)
        finally:
            self._lock.release()


_pools: weakref.WeakValueDictionary[torch.device, _Pool] = weakref.WeakValueDictionary()


class Replay:
    """`function`, captured for arguments like `args`. The caller makes one of these at a time.

    `draws`: it may use the device's generator. torch feeds each replay the generator's state.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        device: torch.device,
        draws: bool,
        args: Sequence[Any],
        in_place: Collection[int],
    ) -> None:
        self._function = function  # The graph launches its kernels, and reads its constants.
        self._device = device
        with torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
            self._pool = _pools.get(device) or _pools.setdefault(device, _Pool(device))
            with self._pool:
                self._staging = Staging(args, in_place)
                self._staging.load(args)
                staged = self._staging.staged(args)
                self._warm_up(staged, draws)
                self._graph, self._results = self._capture(staged)

    def _capture(self, staged: Sequence[Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        try:
            return self._pool.capture(lambda: self._function(*staged))
        except Exception:
            # A capture that fails can leave its pool and the generator in capture mode. The new
            # pool's own capture takes the generator out of it.
            stop_allocating_to(self._device, self._pool.handle)
            _pools[self._device] = _Pool(self._device)
            raise

    def _warm_up(self, staged: Sequence[Any], draws: bool) -> None:
        """Compiling, tuning and loading a kernel all wait for the device, so they come first."""
        before = RandomState([self._device] if draws else [])
        self._pool.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._pool.stream):
                self._function(*staged)
        finally:
            self._pool.stream.synchronize()
            before.restore()

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        with torch.no_grad(), self._pool:
            self._staging.load(args)
            self._graph.replay()
            return owned(self._results)
