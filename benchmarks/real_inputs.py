"""Real text, photographs and speech. What calibrates and what tests have no source in common."""

import io
import random
import re
import subprocess
import wave
from collections.abc import Sequence
from pydoc_data.topics import topics

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoTokenizer

from benchmarks.models import Inputs

CALIBRATING, TESTING = 32, 40
SAMPLING_RATE = 16_000

_SIDE = 224
_MEAN, _SPREAD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def passages(model: str, length: int) -> tuple[list[Inputs], list[Inputs]]:
    """From Python's own reference manual, each `length` tokens long."""
    tokenizer, chooser = AutoTokenizer.from_pretrained(model), random.Random(0)
    texts = [text.split() for _, text in sorted(topics.items()) if len(text.split()) > 2 * length]

    def cut(sources: Sequence[list[str]], count: int) -> list[Inputs]:
        found: list[Inputs] = []
        for index in range(count):
            words = sources[index % len(sources)]
            start = chooser.randrange(len(words) - length)
            text = " ".join(words[start : start + length])
            made = tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
            found.append((made["input_ids"], made["attention_mask"]))
        return found

    return cut(texts[::2], CALIBRATING), cut(texts[1::2], TESTING)


def paragraphs() -> list[str]:
    """Those of Python's reference manual, in a fixed random order."""
    parts = (part for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    found = list(dict.fromkeys(" ".join(part.split()) for part in parts if part.strip()))
    random.Random(0).shuffle(found)
    return found


def sentences(runs: int, length: int) -> list[str]:
    """Runs of `length` sentences in their own order, from evenly spaced places in the manual."""
    manual = " ".join(word for _, text in sorted(topics.items()) for word in text.split())
    found = re.split(r"(?<=[.!?]) ", manual)
    starts = (len(found) * (2 * run + 1) // (2 * runs) for run in range(runs))
    return [sentence for start in starts for sentence in found[start : start + length]]


def speech(text: str) -> np.ndarray:
    """The text as the program espeak-ng reads it aloud, at `SAMPLING_RATE`."""
    from scipy.signal import resample_poly

    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", text]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 2**15
        return resample_poly(samples, SAMPLING_RATE, sound.getframerate()).astype(np.float32)


def photographs() -> tuple[list[Inputs], list[Inputs]]:
    """Crops of scikit-image's and scikit-learn's samples."""
    from skimage import data
    from sklearn.datasets import load_sample_images

    china, flower = load_sample_images().images
    first = [data.astronaut(), data.coffee(), china, data.hubble_deep_field(), data.camera()]
    second = [data.chelsea(), data.rocket(), flower, data.stereo_motorcycle()[0], data.coins()]
    chooser = random.Random(0)

    def crops(sources: Sequence[np.ndarray], count: int) -> list[Inputs]:
        found: list[Inputs] = []
        for index in range(count):
            image = torch.tensor(np.atleast_3d(sources[index % len(sources)])).expand(-1, -1, 3)
            side = round(min(image.shape[:2]) * chooser.uniform(0.5, 1))
            top, left = (chooser.randint(0, size - side) for size in image.shape[:2])
            crop = (image[top : top + side, left : left + side] / 255 - _MEAN) / _SPREAD
            batch = crop.permute(2, 0, 1)[None].contiguous()
            found.append((functional.interpolate(batch, _SIDE, mode="bilinear", antialias=True),))
        return found

    return crops(first, CALIBRATING), crops(second, TESTING)
