"""A pass looks only so far back from each value, however long the chain behind it is."""

import numpy as np
import pytest
import torch

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.passes.recognise import recognise
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.quantization import prequantized
from fxsplit_backend.ir.quantization.recipes import Kernels
from fxsplit_backend.ir.rules.layers import matmul
from fxsplit_backend.ir.value import FLOAT, Value, constant, credit, elementwise
from fxsplit_backend.kv_cache.passes import fills_a_cache
from tests.visits import Visits


def clamped(x):
    return Value("clamp", [x], FLOAT, x.shape, low=0, high=255)


#: From the chain so far, its next link and a result that branches off there.
LINKS = {
    "products": lambda x: (x * 1.5, None),
    "gated_sums": lambda x: (x + x, x * elementwise("sigmoid", x)),
    "gated_stream": lambda x: (x + x * elementwise("sigmoid", x), None),
    "whole_sums": lambda x: (x + x, clamped(x) * 0.5),
    "shifts": lambda x: (x + 1, x * 0.5),
    "slices": lambda x: (shapes.narrow(x, 0, 1, shapes.END), None),
}


def new_input(*shape):
    return Value("input", (), FLOAT, shape, position=0)


def chain(link, length):
    x, branches = elementwise("round", new_input(5000)), []
    for _ in range(length):
        x, branch = link(x)
        branches += [] if branch is None else [branch]
    return Program([], [*branches, x], [])


def run_passes(program, codes=()):
    kernels = Kernels(
        frozenset({"linear"}), has_groups=False, has_weights_only=True, saturates=False
    )
    for run in prequantized.passes_around({"recognise": recognise}, codes, kernels).values():
        run(program)
    fills_a_cache(program)


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_a_chain_longer_than_pythons_stack(link):
    short, long = chain(link, 110), chain(link, 1100)
    with Visits(most=500_000) as few:
        run_passes(short)
    with Visits(most=12 * few.total):
        run_passes(long)


def test_values_of_no_origin_are_not_credited_path_by_path():
    (result,) = chain(lambda x: (x + x, None), 30).results
    with Visits(most=1000):
        credit(result, ())


def test_a_weight_is_not_tried_against_the_codes_of_every_layer():
    def visits(depth):
        codes = [torch.randint(-127, 128, (8, 8), dtype=torch.int8) for _ in range(depth)]
        x = new_input(2, 8)
        for each in codes:
            x = matmul(x, constant(each.numpy().T * np.float32(0.01)))
        program = Program([], [x], [])
        with Visits() as found:
            run_passes(program, codes)
        assert [value.op for value in program.values()].count("dequantize") == depth
        return found

    assert not visits(30).outgrowing(visits(3))
