"""An engine as data, for another process with the same weights on the same kind of machine."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.target import Spec
from fxsplit_backend.targets.build import Engine, Example, Fault, build, for_spec


@dataclass(frozen=True)
class StoredEngine:
    """`contents` is None if the target has to lower the region again."""

    spec: Spec
    contents: Any

    @staticmethod
    def of(spec: Spec, example: Example) -> "StoredEngine":
        """This lowers it once more, since not every engine can export what it has compiled."""
        spec, contents = dataclasses.replace(spec, cache=None), None
        if storage := spec.target.abilities.storage:
            contents = storage.store(for_spec(example.region(), spec))
        return StoredEngine(spec, contents)

    def engine(self, example: Example, *, is_due: bool) -> Engine | Fault:
        """Unless it `is_due`, an export stays in the file until its first call."""
        storage = self.spec.target.abilities.storage
        if self.contents is None or storage is None:
            return build(example.region(), self.spec)
        restored = functools.cache(
            functools.partial(storage.restore, self.contents, example.weights)
        )
        try:
            return Engine(self.spec, restored() if is_due else lambda *inputs: restored()(*inputs))
        except Exception as error:
            return Fault.raised("lower", error)
