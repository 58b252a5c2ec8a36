"""A "cuda" profiler session, around the real start and stop calls."""

import torch

from fxsplit_backend.profiling import ProfilerConfig
from tests.targets.gpu import compiled, needs_gpu, on_the_engine


@needs_gpu
def test_a_cuda_session_covers_the_chosen_calls_of_a_captured_model(monkeypatch):
    events = []

    def noting(name, real):
        return lambda: (events.append(name), real())

    for name in ("start", "stop"):
        real = getattr(torch.cuda.profiler, name)
        monkeypatch.setattr(torch.cuda.profiler, name, noting(name, real))
    config = ProfilerConfig(profiler="cuda", delay_iterations=2, max_iterations=2)
    model, x = torch.nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
    fast = compiled(model, "cudagraphs", profiler=config)
    with on_the_engine():
        for call in range(5):
            events.append(call)
            torch.testing.assert_close(fast(x), model(x))
    assert events == [0, 1, 2, "start", 3, "stop", 4]
