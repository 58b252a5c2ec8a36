"""Layer markers, profiler sessions, and the time of each module inside a compiled piece."""

from fxsplit_backend.profiling.config import ProfilerConfig
from fxsplit_backend.profiling.kernel_profile import profile_modules
from fxsplit_backend.profiling.layers import register_layer
from fxsplit_backend.profiling.markers import mark_block, mark_layers

__all__ = ["ProfilerConfig", "mark_block", "mark_layers", "profile_modules", "register_layer"]
