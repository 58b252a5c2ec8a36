"""What the value guards cost: each model on OpenVINO, beside a build of it with none."""

import statistics
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks import timing
from benchmarks.cuts import checked_pieces
from benchmarks.machine import describe
from benchmarks.models import CASES
from fxsplit_backend import Region
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.translate import translate
from fxsplit_backend.ir.value import Value
from fxsplit_backend.targets import OpenVINO
from fxsplit_backend.targets import ir_target as target

SECONDS = 6


def _unguarded(value: Value) -> Value | None:
    if value.op == "where" and value.inputs[2].op == "attention":
        return value.inputs[2]
    return value.inputs[0] if value.op in ("within", "only_if") else None


def _translate_without_guards(module: torch.fx.GraphModule) -> Program:
    program = translate(module)
    program.assertions = []
    program.rewrite(_unguarded)
    return program


class Unguarded(OpenVINO):
    int_bits, loses_nans = 64, frozenset()

    def program_for(self, region: Region) -> Any:
        with mock.patch.object(target, "translate", _translate_without_guards):
            return super().program_for(region)


@torch.no_grad()
def main() -> None:
    print(describe())
    for name in ("minilm", "distilbert", "resnet-50", "distilgpt2", "dinov2-small"):
        torch.compiler.reset()
        model, inputs = CASES[name].load().eval(), CASES[name].inputs()[0]
        calls = []
        for engine in (OpenVINO(), Unguarded()):
            options = {"targets": [engine], "cache_dir": None}
            fast = torch.compile(model, backend="fxsplit", options=options)
            checked_pieces(fast, model, *inputs)
            calls.append(partial(fast, *inputs))
        pairs: list[list[float]] = []
        while sum(map(sum, pairs)) < SECONDS:  # They share one thread pool, so calls can alternate.
            pairs.append([timing.seconds_of(call) for call in calls])
        print(f"{name}: {statistics.median(a / b for a, b in pairs) - 1:+.1%}")


if __name__ == "__main__":
    main()
