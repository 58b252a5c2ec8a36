"""A lowering has random numbers of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import fxsplit_backend as fxsplit
from fxsplit_backend._torch.tracing import lowering
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.targets import Eager
from tests.spies import assert_equals_eager, compiled, perceptron, served

ONES = torch.ones(2, 2, 8, 8)


def forked():
    with torch.random.fork_rng(devices=[]):
        torch.rand(3)
    return torch.rand(9)


DRAWS = {
    "rand": lambda: torch.rand(9),
    "randn_out": lambda: torch.randn(9, out=torch.empty(9)),
    "randint": lambda: torch.randint(5, 2**40, (9,)),
    "randperm": lambda: torch.randperm(99),
    "randn_like": lambda: torch.randn_like(ONES),
    "randint_like": lambda: torch.randint_like(ONES, 99),
    "normal": lambda: torch.normal(ONES, 2.0),
    "bernoulli": lambda: torch.bernoulli(ONES / 2),
    "multinomial": lambda: torch.multinomial(torch.ones(99), 9),
    "poisson": lambda: torch.poisson(ONES),
    "rrelu": lambda: functional.rrelu(-ONES, training=True),
    "layer": lambda: nn.Linear(3, 3).weight,
    "dropout": lambda: functional.dropout(ONES),
    "native_dropout": lambda: torch.native_dropout(ONES, 0.5, True)[0],
    "attention": lambda: functional.scaled_dot_product_attention(ONES, ONES, ONES, dropout_p=0.5),
    "default_generator": lambda: torch.rand(9, generator=torch.default_generator),
    "fork_rng": forked,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_neither_advances_nor_rewinds_the_global_generator(draw, mode, monkeypatch):
    before, rewinds = torch.get_rng_state(), []
    monkeypatch.setattr(torch.random, "default_generator", Watched(rewinds))
    with mode(), lowering():
        assert not torch.equal(draw(), draw())
    assert torch.equal(torch.get_rng_state(), before) and not rewinds


class Watched:
    def __init__(self, rewinds):
        self.get_state, self.set_state = torch.default_generator.get_state, rewinds.append


def test_a_lowering_may_seed_itself_or_bring_a_generator():
    own = torch.Generator().manual_seed(7)
    want, before = torch.rand(3, generator=own.clone_state()), torch.get_rng_state()
    seed = torch.manual_seed
    with lowering():
        assert torch.equal(torch.rand(3, generator=own), want)
        torch.manual_seed(7)
        assert torch.equal(torch.rand(3), want) and torch.initial_seed() == 7
    assert torch.equal(torch.get_rng_state(), before) and torch.manual_seed is seed


@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
def test_a_graph_that_a_target_traces_follows_the_programs_seed(tracing_mode):
    before = torch.get_rng_state()
    with lowering():
        traced = make_fx(lambda x: torch.rand_like(x), tracing_mode=tracing_mode)(ONES)
    assert torch.equal(torch.get_rng_state(), before)
    got = traced(ONES)
    torch.set_rng_state(before)
    assert torch.equal(got, torch.rand_like(ONES))


def test_a_lowering_leaves_another_threads_seeded_sequence_alone():
    turn = threading.Barrier(2, timeout=30)

    class Draws(Eager):
        freezes_weights, takes_turns = True, False

        def lower(self, region):
            for draw in (lambda: torch.manual_seed(1), *DRAWS.values()) * self.takes_turns:
                turn.wait()
                draw()
                turn.wait()
            return super().lower(region)

    @torch.no_grad()
    def call():
        with fxsplit.record() as report:
            assert_equals_eager(fast, model, ONES)
        return served(report)

    def sequence(between):
        torch.manual_seed(0)
        return [(torch.rand(()), between(), between())[0] for _ in range(len(DRAWS) + 1)]

    fast = compiled(model := perceptron(), target := Draws(), on_error="raise")
    call()  # Dynamo rewinds the generator after its trace.
    want = [*sequence(lambda: None), torch.rand(())]
    model[0].bias.data.add_(1)
    target.takes_turns = True
    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(call)
        got = sequence(turn.wait)
        assert calls.result() == (0, 1)
    WORKER.join()
    assert call() == (1, 0)
    assert [*got, torch.rand(())] == want
