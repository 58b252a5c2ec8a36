"""The settings of the suite, and the check that each group of tests is built on."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import pytest
import torch

from fxsplit_backend import FxsplitWarning, Target, record
from fxsplit_backend.report import Report
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.testing.cuts import CUTS, HostAt
from fxsplit_backend.testing.equality import TOLERANCES, assert_runs_equal
from fxsplit_backend.testing.run import Run, Scenario
from fxsplit_backend.verify.rounding import float32_in


class Suite:
    """A group of tests is a subclass of this, and a base of `Conformance`."""

    #: The target, or the name that it is registered under.
    target: Target | str
    #: Where the tensors of each program are.
    device: str = "cpu"
    #: The relative and absolute error allowed in float32.
    tolerance: float = 1e-4
    #: Where each program is cut; the names are those of `CUTS`.
    cuts: Sequence[str] = tuple(CUTS)
    #: How many random graphs Hypothesis draws.
    random_graphs: int = 50

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "cut" in metafunc.fixturenames:
            metafunc.parametrize("cut", self.cuts)

    @pytest.fixture(autouse=True)
    def _own_dynamo(self) -> Iterator[None]:
        if not hasattr(self, "target"):
            pytest.fail(f"{type(self).__name__} needs a `target`: a Target, or the name of one")
        torch.compiler.reset()
        # An engine has to serve each call, also the first after a weight has changed.
        with warnings.catch_warnings(), WORKER.waiting():
            warnings.simplefilter("error", FxsplitWarning)
            warnings.filterwarnings("ignore", ".* left a call to the host", FxsplitWarning)
            warnings.filterwarnings("ignore", "No node of .* reaches", FxsplitWarning)
            yield

    def compile(
        self,
        function: Callable[..., Any],
        on_host: Callable[[int], bool] = CUTS["uncut"],
        **settings: Any,
    ) -> Callable[..., Any]:
        """`torch.compile` on the target, with nothing to hide a fault: no check and no fallback."""
        options: dict[str, Any] = {
            "targets": [self.target],
            "operator_support": HostAt(on_host),
            "verify": False,
            "on_error": "raise",
        }
        settings.setdefault("fullgraph", True)
        return torch.compile(function, backend="fxsplit", options=options, **settings)

    def check(self, scenario: Scenario, on_host: Callable[[int], bool] = CUTS["uncut"]) -> int:
        """Run a scenario eagerly and compiled, and compare. Returns the calls the engine served."""
        want = self.play(scenario, lambda function, **settings: function)
        with record() as report:
            got = self.play(scenario, lambda f, **settings: self.compile(f, on_host, **settings))
        assert_runs_equal(got, want, max(self.tolerance, self._tf32_tolerance(report)))
        return engine_calls(report, excused=got.hostile_reports)

    def _tf32_tolerance(self, report: Report) -> float:
        """Eager itself rounds some operators to TF32, which has the bits of float16."""
        pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
        device = torch.device(self.device)
        dtypes = {float32_in(op, device) for piece in pieces for op in piece["ops"]}
        return max((TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)

    def play(self, scenario: Scenario, compiler: Callable[..., Callable[..., Any]]) -> Run:
        run = Run(self.device, compiler)
        torch.manual_seed(0)
        with torch.no_grad():
            scenario(run)
        run.observe("the next random number", torch.rand((), device=self.device))
        return run


def engine_calls(report: Report, excused: Sequence[Report] = ()) -> int:
    """Fails unless engines served every call of their pieces, other than those in `excused`."""
    if not report.to_dict()["graphs"]:
        raise AssertionError("no graph reached the backend")
    if _calls(report, "host") > sum(_calls(part, "host") for part in excused):
        raise AssertionError(f"the engine left an ordinary call to the host:\n{report}")
    return _calls(report, "engine")


def _calls(report: Report, server: Literal["engine", "host"]) -> int:
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    return sum(piece["calls"][server] for piece in pieces if piece["target"] is not None)
