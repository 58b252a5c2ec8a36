"""The peak of torch's allocator in a first training step, which is checked, over eager's.

It counts the weights and the batch, but no optimizer's state, which would only lower the ratio.
"""

import argparse
import gc
import itertools
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

import fxsplit_backend as fxsplit

#: A model in training mode, and the arguments with which it returns a loss.
Step = tuple[nn.Module, dict[str, Tensor]]


def _bert(batch: int) -> Step:
    config = transformers.AutoConfig.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    ids, labels = torch.randint(config.vocab_size, (batch, 128)), torch.randint(2, (batch,))
    return transformers.BertForSequenceClassification(config), {"input_ids": ids, "labels": labels}


def _gpt2() -> Step:
    config = transformers.AutoConfig.from_pretrained("distilbert/distilgpt2", use_cache=False)
    ids = torch.randint(config.vocab_size, (2, 256))
    return transformers.GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}


def _resnet() -> Step:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    batch = {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.randint(2, (8,))}
    return transformers.ResNetForImageClassification(config), batch


STEPS: dict[str, Callable[[], Step]] = {
    "minilm-2": lambda: _bert(2),
    "minilm-16": lambda: _bert(16),
    "distilgpt2": _gpt2,
    "resnet-18": _resnet,
}


def peak_of(step: Callable[[], object]) -> int:
    """In bytes, above what was allocated before."""
    gc.collect()  # What is freed inside would count against it.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def measure(name: str, target: str) -> str:
    model, batch = STEPS[name]()
    fast = torch.compile(model, backend="fxsplit", options={"targets": [target]})
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *batch.values()))
    peaks, losses = [], []

    def step(function: Callable[..., transformers.utils.ModelOutput]) -> None:
        torch.manual_seed(0)
        loss = function(**batch).loss
        loss.backward()
        losses.append(loss.item())
        model.zero_grad()

    with fxsplit.record() as report:
        for function in (model, fast, fast):
            peaks.append(held + peak_of(lambda function=function: step(function)))
    torch.testing.assert_close(losses[1:], losses[:1] * 2, rtol=1e-4, atol=1e-4)
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    served = sum(p["flops"] for p in pieces if p["target"] and not p["calls"]["host"])
    return (
        f"{name}: eager {peaks[0] / 1e6:.0f} MB, checked {peaks[1] / peaks[0]:.2f}x, "
        f"unchecked {peaks[2] / peaks[0]:.2f}x; {len(pieces)} pieces, "
        f"{served / sum(p['flops'] for p in pieces):.0%} of the FLOPs on {target}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(STEPS))
    parser.add_argument("--target", default="inductor")
    arguments = parser.parse_args()
    for name in arguments.models.split(","):
        torch.compiler.reset()
        print(measure(name, arguments.target), flush=True)
