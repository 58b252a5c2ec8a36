"""For a target whose engine can time its kernels, which `profile_modules` then shows.

Such a target has a method `kernel_times(region, calls) -> list[KernelTime]`. It runs the region
`calls` times on its example inputs, and returns the kernels in running order.
"""

from fxsplit_backend.target import KernelTime

__all__ = ["KernelTime"]
