"""What a comparison found, and how that stands against the project's goals."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.contenders import EXPORTS, RIVALS, Work
from benchmarks.models import CASES

MIN_EXPORT_SHARE = 0.9
MAX_FIRST_CALL_SHARE = 1 / 3
MAX_ERROR = 1e-4


@dataclass(frozen=True)
class Measured:
    latency_seconds: float
    spread: float
    round_seconds: tuple[float, ...]
    speedup: float
    first_call_seconds: float
    peak_bytes: int
    error: float
    work: Work | None


@dataclass(frozen=True)
class Failed:
    cause: str


Results = Mapping[str, Measured | Failed]
"""One case's results, by contender."""


@dataclass(frozen=True)
class Goal:
    value: float | str
    met: bool


@dataclass(frozen=True)
class CaseGoals:
    """fxsplit on one case. A goal is None when what it compares with was not measured."""

    split: Goal
    error: Goal
    faster_export: str | None
    export_share: float | None
    first_call_share: Goal | None


@dataclass(frozen=True)
class Goals:
    cases: dict[str, CaseGoals | Failed]
    fixed_shapes: Goal | None
    """The geometric mean of the shares of the faster export's speed."""
    changing_shapes: Goal | None


def judge(results: Mapping[str, Results]) -> Goals:
    cases = {case: _judge_case(case, rows) for case, rows in results.items() if "fxsplit" in rows}
    return Goals(cases, _speed_goal(cases, dynamic=False), _speed_goal(cases, dynamic=True))


def variant_shares(results: Mapping[str, Results]) -> dict[str, dict[str, float]]:
    """For each variant of fxsplit and each case, its share of the speed of its faster rival."""
    shares: dict[str, dict[str, float]] = {}
    for case, rows in results.items():
        seconds = {n: row.latency_seconds for n, row in rows.items() if isinstance(row, Measured)}
        for name, rivals in RIVALS.items():
            if name in seconds and (theirs := [seconds[r] for r in rivals if r in seconds]):
                shares.setdefault(name, {})[case] = min(theirs) / seconds[name]
    return shares


def _judge_case(case: str, results: Results) -> CaseGoals | Failed:
    ours = results["fxsplit"]
    if isinstance(ours, Failed):
        return ours
    assert ours.work is not None
    measured = {name: row for name, row in results.items() if isinstance(row, Measured)}
    exports = [name for name in EXPORTS if name in measured and measured[name].error < MAX_ERROR]
    faster = min(exports, key=lambda name: measured[name].latency_seconds, default=None)
    first_call = None
    if "inductor" in measured:
        share = ours.first_call_seconds / measured["inductor"].first_call_seconds
        first_call = Goal(share, share <= MAX_FIRST_CALL_SHARE)
    as_expected = ours.work.split == CASES[case].expected_split and not ours.work.host_reasons
    return CaseGoals(
        split=Goal(", ".join(ours.work.split) or "none", as_expected),
        error=Goal(ours.error, ours.error < MAX_ERROR),
        faster_export=faster,
        export_share=measured[faster].latency_seconds / ours.latency_seconds if faster else None,
        first_call_share=first_call,
    )


def _speed_goal(cases: Mapping[str, CaseGoals | Failed], *, dynamic: bool) -> Goal | None:
    shares = []
    for case, goals in cases.items():
        if CASES[case].dynamic != dynamic:
            continue
        if isinstance(goals, Failed):
            return Goal(f"failed on {case}", met=False)
        if goals.export_share is not None:
            shares.append(goals.export_share)
    if not shares:
        return None
    mean = statistics.geometric_mean(shares)
    return Goal(mean, mean >= MIN_EXPORT_SHARE)
