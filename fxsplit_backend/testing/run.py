"""One run of a scenario, eager or compiled, with a log of all that a caller could see."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit_backend import _torch, record
from fxsplit_backend.report import Report


@dataclass(frozen=True)
class Observation:
    """A value itself, which later calls must leave alone, and a copy of it as it was."""

    label: str
    live: Any
    then: Any


@dataclass(frozen=True)
class Raised:
    kind: type[Exception]
    message: str


class Run:
    """What a scenario makes its tensors with, compiles through, and shows its results to."""

    def __init__(self, device: str, compiler: Callable[..., Callable[..., Any]]) -> None:
        self.device = torch.device(device)
        #: A scenario that computes in 16 bits and returns float32 raises this.
        self.tolerance = 0.0
        self.observations: list[Observation] = []
        self.hostile_reports: list[Report] = []
        self._compiler = compiler
        self._generator = torch.Generator().manual_seed(0)

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=dtype).to(self.device)

    def randint(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape, generator=self._generator).to(self.device)

    def compile(self, function: Callable[..., Any], **settings: Any) -> "Observed":
        """`settings` are those of `torch.compile`. A module is moved to the device."""
        if isinstance(function, torch.nn.Module):
            function.to(self.device)
        return Observed(self, self._compiler(function, **settings))

    def observe(self, label: str, value: Any) -> None:
        for number, leaf in enumerate(_torch.tree_leaves(value)):
            then = leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
            self.observations.append(Observation(f"{label} [{number}]", leaf, then))


class Observed:
    """A function whose results, and whose arguments afterwards, go into the log."""

    def __init__(self, run: Run, function: Callable[..., Any]) -> None:
        self._run, self._function = run, function
        self._calls = 0

    def __call__(self, *args: Any) -> Any:
        """An ordinary call: each acc piece has to serve it on its engine."""
        result = self._function(*args)
        self._log(args, result)
        return result

    def hostile(self, *args: Any) -> None:
        """A call that an engine may decline, and for which eager may raise."""
        with record() as report:
            try:
                result = self._function(*args)
            except Exception as error:
                result = Raised(type(error), str(error))
        self._run.hostile_reports.append(report)
        self._log(args, result)

    def _log(self, args: tuple[Any, ...], result: Any) -> None:
        self._calls += 1
        self._run.observe(f"result of call {self._calls}", result)
        tensors = [leaf for leaf in _torch.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        self._run.observe(f"argument after call {self._calls}", tensors)


Scenario = Callable[[Run], None]


class Scenarios(dict[str, Scenario]):
    """Scenarios by name. Each starts with gradients off and with the same seed."""

    def add(self, scenario: Scenario) -> Scenario:
        self[scenario.__name__] = scenario
        return scenario

    def on_randn(self, *shapes: tuple[int, ...]) -> Callable[[Callable[..., Any]], None]:
        """Adds a function that is called three times, on fresh tensors of these shapes."""

        def add(function: Callable[..., Any]) -> None:
            def scenario(run: Run) -> None:
                compiled = run.compile(function)
                for _ in range(3):
                    compiled(*(run.randn(*shape) for shape in shapes))

            self[function.__name__] = scenario

        return add
