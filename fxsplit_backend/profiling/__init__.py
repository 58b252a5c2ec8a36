"""Layer markers, profiler sessions, and the time of each module inside a compiled piece."""

from typing import TYPE_CHECKING, Any

from fxsplit_backend.profiling.config import ProfilerConfig
from fxsplit_backend.profiling.layers import register_layer
from fxsplit_backend.profiling.markers import mark_block, mark_layers

if TYPE_CHECKING:
    from fxsplit_backend.profiling.kernel_profile import profile_modules

__all__ = ["ProfilerConfig", "mark_block", "mark_layers", "profile_modules", "register_layer"]


def __getattr__(name: str) -> Any:
    """`profile_modules` needs the whole backend, whose options need this package."""
    if name != "profile_modules":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fxsplit_backend.profiling.kernel_profile import profile_modules

    return profile_modules
