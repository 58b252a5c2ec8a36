"""Saves and restores torch's random generators."""

from collections.abc import Iterable
from typing import Any

import torch


class RandomState:
    """The generators of some devices as they are now. A `with` block ends by restoring them.

    They belong to all threads, so this rewinds the others' draws too. Use it only where this
    thread has to draw numbers that must not count.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = tuple(devices)
        self._states = [
            torch.get_rng_state()
            if d.type == "cpu"
            else torch.get_device_module(d).get_rng_state(d)
            for d in self.devices
        ]

    @staticmethod
    def of_all_devices() -> "RandomState":
        """Without starting a GPU that the process has not used."""
        kind = torch.accelerator.current_accelerator()
        gpus: Any = kind and torch.get_device_module(kind)
        is_started = gpus and getattr(gpus, "is_initialized", gpus.is_available)()
        count = gpus.device_count() if is_started else 0
        return RandomState(
            [torch.device("cpu"), *(torch.device(f"{kind}:{i}") for i in range(count))]
        )

    def restore(self) -> None:
        for device, state in zip(self.devices, self._states, strict=True):
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_exception: object) -> None:
        self.restore()
