"""For a service: `accelerate` an object, `warm_up`, `save`, and `load` in each worker."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from fxsplit_backend.serving.accelerator import Accelerator, Settings
from fxsplit_backend.serving.files import load, save
from fxsplit_backend.serving.modules import accelerator_of, attach, models_in
from fxsplit_backend.serving.warming import warm_up

__all__ = ["accelerate", "load", "save", "warm_up"]

Thing = TypeVar("Thing")


def accelerate(
    thing: Thing,
    options: Mapping[str, Any] | None = None,
    *,
    mode: str | None = None,
    dynamic: bool | None = None,
) -> Thing:
    """Compile, in place, the modules that do the work of `thing`, so that its own methods get fast.

    `thing` is a module, or an object that holds some, such as a pipeline. It is returned.

    `options` and `mode` are torch.compile's. With `dynamic=False` each shape gets a trace of its
    own. By default the first trace holds for any batch and length, and with `True` also for any
    height and width of an image.

    A second call keeps what it leaves out, and starts afresh only if it gives something else.
    """
    arguments: dict[str, Any] = {"options": options, "mode": mode, "dynamic": dynamic}
    given = {name: value for name, value in arguments.items() if value is not None}
    for model in models_in(thing):
        earlier = accelerator_of(model)
        settings = dataclasses.replace(earlier.settings if earlier else Settings(), **given)
        new = Accelerator(type(model).__name__, settings)
        if earlier is None or new.settings != earlier.settings:
            attach(model, new)
    return thing
