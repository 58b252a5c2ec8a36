"""Passes over a program, and the one place that runs them."""

from collections.abc import Callable, Mapping

from fxsplit_backend.ir.program import Program

#: Changes a program in place. It needs, and leaves, one that `verifier.verify` accepts.
Pass = Callable[[Program], None]

#: Each is given a stage's name and the program that it left. The tests and the operator sweep put
#: `verifier.verify` here; users are spared its time.
OBSERVERS: list[Callable[[str, Program], None]] = []


def run_passes(program: Program, passes: Mapping[str, Pass]) -> None:
    for name, run in passes.items():
        run(program)
        finished(name, program)


def finished(stage: str, program: Program) -> None:
    for observer in OBSERVERS:
        observer(stage, program)
