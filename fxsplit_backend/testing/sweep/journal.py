"""The outcomes of a sweep, in a file that grows by a line for each case, so that it can resume."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fxsplit_backend.testing.sweep.cases import Case
from fxsplit_backend.testing.sweep.trial import Outcome

_SCHEMA = 1


class Journal:
    """`outcomes` has one for each target. Of two lines for a case, the later one counts."""

    def __init__(self, path: Path | None, settings: dict[str, Any]) -> None:
        self.settings, self._path = settings, path
        self.outcomes: dict[Case, list[Outcome]] = {}
        header = {"schema": _SCHEMA, **settings}
        if path is None:
            return
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(header) + "\n")
        first, *lines = path.read_text().splitlines() or [""]
        if first != json.dumps(header):
            raise ValueError(f"{path} is not a journal of this sweep, which would begin {header}")
        for case, outcomes in map(json.loads, lines):
            self.outcomes[Case(*case)] = [Outcome(**outcome) for outcome in outcomes]

    def has_passed(self, case: Case) -> bool:
        return case in self.outcomes and not any(o.faults for o in self.outcomes[case])

    def add(self, case: Case, outcomes: list[Outcome]) -> None:
        self.outcomes[case] = outcomes
        if self._path is not None:
            with self._path.open("a") as file:
                file.write(json.dumps([case, list(map(asdict, outcomes))]) + "\n")

    def summary(self) -> dict[str, Any]:
        """For each target, counts by source and dtype, and the operators that are verified on it.

        An operator is verified by a sample that passes, in a case that has no wrong sample.
        """
        targets = {}
        for index, name in enumerate(self.settings["targets"]):
            counts: dict[str, dict[str, int]] = {}
            operators: set[str] = set()
            for case, outcomes in self.outcomes.items():
                outcome = outcomes[index]
                row = counts.setdefault(f"{case.source} {case.dtype}", dict.fromkeys(_COUNTS, 0))
                found = 1, bool(outcome.whole), outcome.samples, outcome.whole, len(outcome.faults)
                for key, number in zip(_COUNTS, found, strict=True):
                    row[key] += number
                operators.update(() if outcome.faults else outcome.operators)
            targets[name] = {"counts": dict(sorted(counts.items())), "operators": sorted(operators)}
        return {"schema": _SCHEMA, **self.settings, "targets": targets}


_COUNTS = ("cases", "cases_on_engine", "samples", "samples_on_engine", "wrong")
