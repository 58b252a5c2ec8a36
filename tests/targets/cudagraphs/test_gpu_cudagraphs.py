"""What only a GPU can show of the cudagraphs target, beyond the conformance suite."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import CudaGraphs
from fxsplit_backend.testing.suite import engine_calls
from tests.targets.gpu import compiled, keep_the_stream_busy, needs_gpu, on_the_engine

pytestmark = needs_gpu
launches = []


@torch.library.custom_op("gpu_tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    launches.append(x.shape)
    return x + 1


@torch.library.custom_op("gpu_tests::waits", mutates_args=())
def waits(x: torch.Tensor) -> torch.Tensor:
    return x + x.sum().item()


noted.register_fake(torch.empty_like)
waits.register_fake(torch.empty_like)


@pytest.fixture(params=[True, False], ids=["inductor", "eager kernels"])
def target(request):
    return CudaGraphs(inductor=request.param, capturable_ops=[noted], max_shapes=2)


def rand(*shape):
    return torch.randn(shape, device="cuda")


def test_each_shape_is_captured_once_and_then_runs_no_python(target):
    fast = compiled(lambda x: noted(x.sin()), target, dynamic=True)
    launches.clear()
    with on_the_engine():
        for x in [rand(n) for n in (4, 6) * 3]:
            torch.testing.assert_close(fast(x), x.sin() + 1)
    assert launches == [(4,), (4,), (6,), (6,)], "a warm-up and a capture for each"
    with pytest.warns(fxsplit.FxsplitWarning, match="max_shapes"):
        torch.testing.assert_close(fast(x := rand(9)), x.sin() + 1)


def test_pieces_around_a_synchronising_operator_keep_their_results(target):
    def program(x):
        return waits(before := x.sin()).cos(), before

    fast, inputs = compiled(program, target), [rand(8) for _ in range(3)]
    with on_the_engine():
        results = list(map(fast, inputs))
    torch.testing.assert_close(results, list(map(program, inputs)))


def test_a_weight_that_is_written_or_moved_is_seen(target):
    model, x = nn.Linear(8, 8).cuda(), rand(4, 8)
    fast, old = compiled(model, target), model.weight.data
    with on_the_engine():
        for weight in (old, old, rand(8, 8), old):
            model.weight.data = weight.mul_(2)
            torch.testing.assert_close(fast(x), model(x))


def test_random_numbers_are_eagers_from_the_first_call_on(target):
    def draws(function):
        torch.manual_seed(1)
        return [function(torch.ones(64, device="cuda")) for _ in range(3)], rand(2)

    def program(x):
        return x * torch.rand_like(x)

    with on_the_engine():
        torch.testing.assert_close(draws(compiled(program, target)), draws(program))


def test_replays_on_two_streams_wait_for_their_inputs_and_for_each_other(target):
    fast, results = compiled(lambda x: x * 2, target), []
    with on_the_engine():
        fast(rand(64))
        for value in (1.0, 2.0):
            with torch.cuda.stream(torch.cuda.Stream()):
                keep_the_stream_busy()
                results.append(fast(torch.full((64,), value, device="cuda")))
    torch.cuda.synchronize()
    assert [result.unique().item() for result in results] == [2, 4]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_model_on_another_device_leaves_the_current_one_alone(target):
    x = torch.randn(8, device="cuda:1")
    with on_the_engine():
        torch.testing.assert_close(compiled(lambda x: x.sin(), target)(x), x.sin())
    assert torch.cuda.current_device() == 0


def test_pieces_share_one_pool():
    def program(x):
        for _ in range(8):
            x = waits(x[:, None].repeat(1, 1 << 16).mean(1) * 0)
        return x

    torch.cuda.empty_cache()
    before, one_piece = torch.cuda.memory_reserved(), 256 * (1 << 16) * 4
    fast = compiled(program, CudaGraphs(inductor=False))
    with on_the_engine():
        fast(rand(256))
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 3 * one_piece


def test_a_failed_capture_leaves_the_stream_the_generator_and_later_captures_working():
    wrongly_vouching = CudaGraphs(inductor=False, capturable_ops=[waits])
    fast, x = compiled(lambda x: waits(x), wrongly_vouching, on_error="fallback"), rand(8)
    with pytest.warns(fxsplit.FxsplitWarning):
        torch.testing.assert_close(fast(x), waits(x))
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    with on_the_engine():
        torch.testing.assert_close(compiled(lambda x: x * 2, "cudagraphs")(x := rand(8)), x * 2)


def test_under_reduce_overhead_the_caller_owns_each_result():
    model, inputs = nn.Linear(8, 8).cuda(), [rand(4, 8) for _ in range(5)]
    fast = torch.compile(model, backend="fxsplit", mode="reduce-overhead")
    with on_the_engine():
        torch.testing.assert_close(list(map(fast, inputs)), list(map(model, inputs)))


def test_under_reduce_overhead_no_thread_gets_anothers_result():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)).cuda()
    fast, requests = (
        torch.compile(model, backend="fxsplit", mode="reduce-overhead"),
        rand(8, 50, 256),
    )

    @torch.no_grad()
    def serve(number):
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None):
            return torch.cat([fast(x[None].clone()) for x in requests[number]]).cpu()

    torch.cuda.synchronize()
    with on_the_engine(), ThreadPoolExecutor(8) as pool:
        results = torch.stack(list(pool.map(serve, range(8))))
        torch.testing.assert_close(results, model(requests).cpu(), atol=1e-4, rtol=1e-4)


def test_a_capture_while_other_threads_use_the_gpu_spoils_neither():
    fast, done = compiled(lambda x: x.sin() * 2, "cudagraphs", dynamic=True), threading.Event()

    def work():
        while not done.is_set():
            assert torch.ones(1000, device="cuda").sum().item() == 1000

    with ThreadPoolExecutor(2) as pool, on_the_engine():
        others = [pool.submit(work) for _ in range(2)]
        try:
            for x in map(rand, range(2, 12)):
                torch.testing.assert_close(fast(x), x.sin() * 2)
        finally:
            done.set()
    assert [other.result() for other in others] == [None, None]


def test_training_under_reduce_overhead_follows_eager():
    def losses(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.GELU(), nn.Linear(32, 1)).cuda()
        step, optimizer, found = compile(model), torch.optim.SGD(model.parameters(), 0.1), []
        for x in rand(6, 16, 8):
            found.append(step(x).square().mean() + step(-x).square().mean())
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return found

    with fxsplit.record() as report:
        got = losses(partial(torch.compile, backend="fxsplit", mode="reduce-overhead"))
    torch.testing.assert_close(got, losses(lambda model: model))
    assert engine_calls(report) == 24
