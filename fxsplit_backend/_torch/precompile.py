"""torch's own two ways to take compiled work to another process."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch import config
from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

__all__ = ["SerializableCallable", "artifact_kind", "is_precompiling", "without_inductors_cache"]


def is_precompiling() -> bool:
    """Whether the backend is being called for `aot_compile`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "aot_compile_fullgraph":
        frame = frame.f_back
    return frame is not None


def without_inductors_cache() -> contextlib.AbstractContextManager[Any]:
    """`aot_compile` has AOTAutograd make an entry of its cache, which only Inductor can fill."""
    return config.patch(force_autograd_cache=False, bundled_autograd_cache=False)


def artifact_kind(
    name: str, read: Callable[[str], bytes], write: Callable[[str, bytes], None]
) -> Callable[[str], None]:
    """Returns a function that has `save_cache_artifacts` take the entry with some key.

    That calls `read`, so no entry is in memory before. `load_cache_artifacts` calls `write`.
    """

    @CacheArtifactFactory.register
    class Artifact(CacheArtifact):
        @staticmethod
        def type() -> str:
            return name

        def populate_cache(self) -> None:
            if self.content:
                write(self.key, self.content)

    class Unread(Artifact):
        def __getattribute__(self, attribute: str) -> object:
            return read(self.key) if attribute == "content" else super().__getattribute__(attribute)

    def record(key: str) -> None:
        recorded = CacheArtifactManager._new_cache_artifacts[name]
        if all(artifact.key != key for artifact in recorded):
            recorded.append(Unread(key, b""))

    return record
