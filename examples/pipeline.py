"""Run a pretrained language model on two ranks, each of which loads only its own weights.

torchrun --nproc-per-node 2 examples/pipeline.py
"""

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fxsplit_backend.placement import Device, place

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "Water is made of hydrogen and",
    "The opposite of hot is",
    "Romeo and Juliet was written by William",
]


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    batch = dict(tokenizer(PROMPTS, padding=True, return_tensors="pt"))
    batch |= {"use_cache": False, "logits_to_keep": 1}
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()

    # In float32 the weights take 538 MB, so neither device could hold the model alone.
    devices = [Device("cpu0", "400MB"), Device("cpu1", "400MB")]
    placement = place(model, (), devices, kwargs=batch)
    checkpoint = hf_hub_download(MODEL, "model.safetensors")
    pipeline = placement.pipeline(microbatches=2, checkpoint=checkpoint)
    output = pipeline(**batch)

    if pipeline.is_last:
        print(placement, end="\n\n")
        for prompt, logits in zip(PROMPTS, output.logits, strict=True):
            print(f"{prompt} ...{tokenizer.decode(logits[-1].argmax())}")


if __name__ == "__main__":
    main()
