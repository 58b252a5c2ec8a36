"""Keeps `generate` from compiling a model itself, as it does for a static cache on a GPU.

Inside its `torch.compile`, an accelerated model would be a plain one, and get Inductor's kernels.
"""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from fxsplit_backend.errors import warn

_METHOD = "get_compiled_call"


class PlainCall:
    """Stands for that method of transformers' models."""

    def __init__(self, module: Module) -> None:
        self._module, self._has_warned = module, False

    def __call__(self, compile_config: Any = None) -> Callable[..., Any]:
        is_the_users = compile_config is not None and compile_config != type(compile_config)()
        if is_the_users and not self._has_warned:
            self._has_warned = True
            warn(
                f"{type(self._module).__name__} is accelerated, so generate's compile_config has "
                "no effect. accelerate() takes options and a mode."
            )
        return self._module.__call__


def compiles_itself(module: Module) -> bool:
    """Not if the instance has a method of the user's."""
    is_free = isinstance(vars(module).get(_METHOD), PlainCall | None)
    return is_free and hasattr(type(module), _METHOD) and hasattr(type(module), "generate")


def set_plain_call(module: Module, is_accelerated: bool) -> None:
    if compiles_itself(module):
        vars(module).pop(_METHOD, None)
        if is_accelerated:
            vars(module)[_METHOD] = PlainCall(module)
