"""`SentenceTransformer.encode` with `skip_padding`, against the library's own back ends."""

import argparse
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.machine import describe

_WORDS = "the a river bank quickly model of was under seven bright cannot harbour and letter in"
_WAYS = ("eager", "fxsplit", "openvino", "onnx")
_REQUESTS, _TEXTS = 8, 12
_own: dict[str, Any] = {}


def requests(are_real: bool) -> list[list[str]]:
    if are_real:
        from benchmarks.real_inputs import sentences

        texts = sentences(_REQUESTS, _TEXTS)
        return [texts[at : at + _TEXTS] for at in range(0, len(texts), _TEXTS)]
    draw = random.Random(0)

    def text() -> str:
        return " ".join(draw.choices(_WORDS.split(), k=round(draw.lognormvariate(2.6, 0.7)) + 1))

    return [[text() for _ in range(size)] for size in (1, 1, 1, 1, 2, 3, 4, 8, 16)]


def prepare(way: str, name: str, optimum: str, texts: list[list[str]]) -> np.ndarray:
    _own["requests"] = texts
    if way in ("openvino", "onnx"):
        sys.path.insert(0, optimum)
        sys.modules.update(diffusers=None, peft=None)  # These need the newer transformers.
    from sentence_transformers import SentenceTransformer

    settings: dict[str, Any] = {"export": True}
    if way == "openvino":
        settings["ov_config"] = {"INFERENCE_PRECISION_HINT": "f32"}
    if way in ("openvino", "onnx"):
        _own["model"] = SentenceTransformer(name, backend=way, model_kwargs=settings)
    else:
        _own["model"] = model = SentenceTransformer(name)
    if way == "fxsplit":
        import fxsplit_backend as fxsplit

        with fxsplit.warm_up():
            fxsplit.accelerate(model, {"on_miss": "raise", "skip_padding": True})
            for request in texts[0], texts[-2]:
                model.encode(request)
        with fxsplit.record() as report:
            serve()
        [graph] = report.to_dict()["graphs"]
        assert not any(piece["flops"] * piece["calls"]["host"] for piece in graph["pieces"])
    return np.concatenate(serve())


def serve() -> list[np.ndarray]:
    return [_own["model"].encode(texts) for texts in _own["requests"]]


def burst() -> float:
    return timing.burst(serve)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encode", description=__doc__)
    parser.add_argument("optimum", help="the folder that `make build/optimum` fills")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    parser.add_argument("--sentences", action="store_true", help=f"{_TEXTS} real ones a request")
    args = parser.parse_args()
    print(describe())
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {way: stack.enter_context(ProcessPoolExecutor(1, context)) for way in _WAYS}
        results = [
            p.submit(prepare, w, args.model, args.optimum, requests(args.sentences)).result()
            for w, p in pools.items()
        ]
        for result in results[1:]:
            np.testing.assert_allclose(result, results[0], atol=1e-4)
        bursts = {w: lambda pool=pool: pool.submit(burst).result() for w, pool in pools.items()}
        timings = timing.interleave(bursts, args.rounds)
    print("fxsplit has one graph, with all its FLOPs on the engine.")
    for way, found in timings.items():
        ratio = found.mean / timings["fxsplit"].mean
        print(
            f"{way}: {found.mean * 1e3:.0f} ms ± {found.uncertainty:.0%}, {ratio:.2f} of fxsplit's"
        )


if __name__ == "__main__":
    main()
