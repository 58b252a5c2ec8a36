"""For a service: `accelerate` an object, `warm_up`, `save`, and `load` in each worker."""

from collections.abc import Mapping
from typing import Any, TypeVar

from fxsplit_backend.serving.accelerator import Accelerator
from fxsplit_backend.serving.files import load, save
from fxsplit_backend.serving.modules import accelerator_of, attach, models_in
from fxsplit_backend.serving.warming import warm_up

__all__ = ["accelerate", "load", "save", "warm_up"]

Thing = TypeVar("Thing")


def accelerate(thing: Thing, options: Mapping[str, Any] | None = None) -> Thing:
    """Compile, in place, the modules that do the work of `thing`, so that its own methods get fast.

    `thing` is a module, or an object that holds some, such as a pipeline. It is returned. A second
    call changes nothing, unless it gives other options.
    """
    for model in models_in(thing):
        earlier = accelerator_of(model)
        if earlier is None or options not in (None, earlier.given):
            attach(model, Accelerator(type(model).__name__, {} if options is None else options))
    return thing
