"""The time to a first answer with each layer a `nested_compile_region`, over the time without."""

import argparse
import copy
import functools

import torch
import transformers

import fxsplit_backend as fxsplit
from benchmarks import timing


def first_answer(model: torch.nn.Module, ids: torch.Tensor, want: torch.Tensor) -> float:
    torch.compiler.reset()
    fast, found = torch.compile(model, backend="fxsplit", options={"cache_dir": None}), []
    with fxsplit.record() as report:
        seconds = timing.seconds_of(lambda: found.append(fast(ids).last_hidden_state))
    torch.testing.assert_close(found[0], want, atol=1e-3, rtol=1e-3)
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    assert not any(piece["flops"] and piece["calls"]["host"] for piece in pieces), report
    return seconds


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L12-v2")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    plain = transformers.AutoModel.from_pretrained(arguments.model).eval()
    marked, layers = copy.deepcopy(plain), "encoder.layer"
    kind = type(marked.get_submodule(layers)[0])
    region = torch.compiler.nested_compile_region(kind.forward)
    with_region = type(kind.__name__, (kind,), {"forward": region})
    for layer in marked.get_submodule(layers):
        layer.__class__ = with_region
    ids = torch.randint(plain.config.vocab_size, (1, 32))
    want = plain(ids).last_hidden_state
    models = {"without": plain, "with": marked}
    runs = {name: functools.partial(first_answer, m, ids, want) for name, m in models.items()}
    timing.interleave(runs, 1)  # Imports.
    times = timing.interleave(runs, arguments.rounds)
    for name, seconds in times.items():
        print(f"{name} regions: {seconds.median:.1f} s, ±{seconds.spread:.0%}")
    print(
        f"{times['with'].median / times['without'].median:.2f} of the time; all FLOPs on the engine"
    )


if __name__ == "__main__":
    main()
