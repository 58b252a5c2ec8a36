"""Programs drawn by Hypothesis: views, writes and symbolic sizes, cut at random places."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st

from fxsplit_backend.testing.equality import assert_runs_equal
from fxsplit_backend.testing.run import Run
from fxsplit_backend.testing.suite import Suite

_STEPS = (
    *("{a}.tanh()", "{a}.relu()", "{a} * 0.5 + 1", "{a}.clone()", "{a}.softmax(-1)"),
    *("{a} + {b}", "{a} * {b}.sin()", "torch.maximum({a}, {b})", "{a}.tanh() @ {b}.t()"),
    *("{a}.sum(0, keepdim=True)", "{a}.mean(1, keepdim=True)", "torch.cat([{a}, {b}])"),
    *("{a}.t()", "{a}[1:]", "{a}[:, ::2]", "{a}[-1:]", "{a}.reshape(1, -1)", "{a}.contiguous()"),
    *("{a}[:1].expand({b}.shape[0], -1) + 1", "{a} / {b}.shape[1]"),
    *("{a}.mul_(0.5)", "{a}.add_({b}.tanh())", "{a}[:1].fill_(2)", "{a}.copy_({b}.cos())"),
)
_SHAPES = ((5, 7), (6, 11), (9, 4))
_MAX_STEPS = 10


@dataclass(frozen=True)
class RandomGraph:
    source: str
    dynamic: bool
    on_host: frozenset[int]

    def __repr__(self) -> str:
        return f"\n{self.source}\n# dynamic={self.dynamic}, on the host: {sorted(self.on_host)}\n"

    def __call__(self, run: Run) -> None:
        compiled = run.compile(_define(self.source), dynamic=self.dynamic)
        for rows, columns in _SHAPES if self.dynamic else _SHAPES[:1] * 2:
            compiled(run.randn(rows, columns), run.randn(columns, rows).t())


def _source(lines: list[str], results: list[int]) -> str:
    returned = "return " + "".join(f"v{number}, " for number in results)
    return "\n    ".join(["def program(v0, v1):", *lines, returned])


def _define(source: str) -> Callable[..., Any]:
    names: dict[str, Any] = {"torch": torch, "__name__": __name__}
    exec(source, names)
    return names["program"]


def _is_valid(lines: list[str]) -> bool:
    """Whether eager runs the lines at every shape, and the last one gives a tensor with data."""
    program = _define(_source(lines, [len(lines) + 1]))
    try:
        return all(program(torch.ones(s), torch.ones(s[::-1]).t())[0].numel() for s in _SHAPES)
    except RuntimeError:
        return False


@st.composite
def graphs(draw: st.DrawFn) -> RandomGraph:
    lines: list[str] = []
    for step in draw(st.lists(st.sampled_from(_STEPS), min_size=3, max_size=_MAX_STEPS)):
        count = len(lines) + 2
        a, b = (f"v{count - 1 - draw(st.integers(0, count - 1))}" for _ in range(2))
        for operand in (b, a):
            if _is_valid([*lines, line := f"v{count} = {step.format(a=a, b=operand)}"]):
                lines.append(line)
                break
    hypothesis.assume(lines)
    last = len(lines) + 1
    results = [last, *draw(st.lists(st.integers(0, last), max_size=3))]
    on_host = draw(st.frozensets(st.integers(0, 2 * _MAX_STEPS), max_size=_MAX_STEPS))
    return RandomGraph(_source(lines, results), draw(st.booleans()), on_host)


class RandomGraphTests(Suite):
    def test_random_graphs_equal_eager(self) -> None:
        @hypothesis.settings(
            max_examples=self.random_graphs,
            deadline=None,
            derandomize=True,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(graphs())
        def holds(graph: RandomGraph) -> None:
            torch.compiler.reset()
            try:
                self.check(graph, graph.on_host.__contains__)
            except Exception:
                hypothesis.assume(self._torch_itself_is_right(graph))
                raise

        holds()

    def _torch_itself_is_right(self, graph: RandomGraph) -> bool:
        """What AOTAutograd gets wrong reaches every backend wrong."""
        torch.compiler.reset()
        want = self.play(graph, lambda function, **settings: function)
        try:
            got = self.play(graph, functools.partial(torch.compile, backend="aot_eager"))
            assert_runs_equal(got, want, self.tolerance)
        except Exception:
            return False
        return True
