"""What a target owes to the process that it runs in, and to callers of every kind."""

import copy
import gc
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from fxsplit_backend import Region, record
from fxsplit_backend.targets.registry import target_named
from fxsplit_backend.testing.cuts import CUTS
from fxsplit_backend.testing.run import Run
from fxsplit_backend.testing.suite import Suite, engine_calls

_THREADS, _CALLS = 8, 20
_DEADLINE_SECONDS = 120


def _network() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Sigmoid()).eval()


def _settings() -> dict[str, Any]:
    return {
        "threads": torch.get_num_threads(),
        "gradients": torch.is_grad_enabled(),
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "matmul precision": torch.get_float32_matmul_precision(),
        "denormals": (torch.tensor(1e-40) * 1).item(),
        "compiling": torch.compiler.is_compiling(),
        "Ctrl-C": signal.getsignal(signal.SIGINT),
    }


class CallerTests(Suite):
    @pytest.fixture
    def network(self) -> Iterator[nn.Module]:
        with torch.no_grad():
            yield _network().to(self.device)

    def _input(self) -> Tensor:
        return torch.randn(4, 8, device=self.device)

    def _assert_close(self, got: Tensor, want: Tensor) -> None:
        torch.testing.assert_close(got, want, rtol=self.tolerance, atol=self.tolerance)

    def test_threads_share_a_model_from_its_first_call(self, network: nn.Module, cut: str) -> None:
        compiled, start = self.compile(network, CUTS[cut]), threading.Barrier(_THREADS)
        inputs = [[self._input() for _ in range(_CALLS)] for _ in range(_THREADS)]

        @torch.no_grad()
        def serve(requests: list[Tensor]) -> Tensor:
            start.wait(_DEADLINE_SECONDS)
            return torch.stack([compiled(x) for x in requests])

        with record() as report, ThreadPoolExecutor(_THREADS) as pool:
            results = list(pool.map(serve, inputs, timeout=_DEADLINE_SECONDS))
        for got, requests in zip(results, inputs, strict=True):
            self._assert_close(got, network(torch.stack(requests)))
        engine_calls(report)

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    def test_a_forked_child_runs_the_model_and_frees_it(self) -> None:
        if self.device != "cpu" or not hasattr(os, "fork"):
            pytest.skip("only the CPU can be used after a fork")

        def program(x: Tensor) -> Tensor:  # None of these uses OpenMP, which hangs after a fork.
            return (x * 2 + 1) * x

        compiled, x = self.compile(program), self._input()
        compiled(x)
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_DEADLINE_SECONDS // 4)
                self._assert_close(compiled(x + 1), program(x + 1))
                torch.compiler.reset()
                gc.collect()
                status = 0
            finally:
                os._exit(status)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0, "it failed, or hung"
        self._assert_close(compiled(x), program(x))

    def test_inference_mode_comes_and_goes(self) -> None:
        def scenario(run: Run) -> None:
            compiled = run.compile(_network())
            for inference in (True, False, True):
                with torch.inference_mode(inference), torch.no_grad():
                    run.observe("is_inference", compiled(run.randn(4, 8)).is_inference())

        self.check(scenario)

    def test_weights_made_in_inference_mode_are_never_stale(self) -> None:
        @torch.inference_mode()
        def scenario(run: Run) -> None:
            compiled = run.compile(model := _network())
            for _ in range(2):
                compiled(run.randn(4, 8))
                next(model.parameters()).mul_(2)

        self.check(scenario)

    def test_autocast_comes_and_goes(self, cut: str) -> None:
        def scenario(run: Run) -> None:
            compiled = run.compile(_network())
            for enabled in (True, False, True):
                with torch.autocast(run.device.type, torch.bfloat16, enabled):
                    compiled(run.randn(4, 8))

        self.check(scenario, CUTS[cut])

    def test_a_deep_copy_has_weights_of_its_own(self, network: nn.Module) -> None:
        compiled, x = self.compile(network), self._input()
        before = compiled(x)
        duplicate: Any = copy.deepcopy(compiled)
        next(network.parameters()).mul_(2)
        with record() as report:
            self._assert_close(duplicate(x), before)
            self._assert_close(compiled(x), network(x))
        engine_calls(report)

    def test_the_model_runs_after_dynamo_is_reset(self, network: nn.Module) -> None:
        compiled, x = self.compile(network), self._input()
        for _ in range(2):
            with record() as report:
                self._assert_close(compiled(x), network(x))
            engine_calls(report)
            torch.compiler.reset()

    def test_a_deleted_model_frees_its_engines(self, monkeypatch: pytest.MonkeyPatch) -> None:
        target = target_named(self.target) if isinstance(self.target, str) else self.target
        lower, engines = type(target).lower, weakref.WeakSet[Callable[..., Any]]()

        def watched(self: Any, region: Region) -> Callable[..., Any]:
            engine = lower(self, region)
            engines.add(wrapper := lambda *args: engine(*args))
            return wrapper

        monkeypatch.setattr(type(target), "lower", watched)
        model = _network().to(self.device)
        with torch.no_grad():
            self.compile(model)(self._input())
        if not engines:
            pytest.skip("the target took no part of the model")
        weight = weakref.ref(next(model.parameters()).untyped_storage())
        del model
        torch.compiler.reset()
        gc.collect()
        assert not engines, "an engine is still alive"
        assert weight() is None, "a weight is still alive"

    def test_the_process_is_left_as_it_was(
        self,
        network: nn.Module,
        tmp_path: Path,
        monkeypatch: pytest.MonkeyPatch,
        capfd: pytest.CaptureFixture[str],
    ) -> None:
        monkeypatch.chdir(tmp_path)
        before, compiled = _settings(), self.compile(network, CUTS["thirds"])
        for _ in range(2):
            compiled(self._input())
        assert _settings() == before, f"the settings went from {before} to {_settings()}"
        assert not list(tmp_path.iterdir()), "a file was written to the current folder"
        printed = "".join(capfd.readouterr())
        assert not printed, f"something was printed: {printed}"
