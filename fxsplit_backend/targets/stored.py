"""An engine as data, for another process with the same weights on the same kind of machine."""

import dataclasses
import functools
from dataclasses import dataclass

from fxsplit_backend.target import Spec
from fxsplit_backend.targets.build import Engine, Example, Fault, build


@dataclass(frozen=True)
class StoredEngine:
    """`contents` is None if the target has to lower the region again."""

    spec: Spec
    contents: object

    @staticmethod
    def of(engine: Engine) -> "StoredEngine":
        """Exports the engine, and compiles nothing.

        An engine may point into its frozen weights, so hold them until the result has been written.
        """
        contents, storage = engine.restored_from, engine.spec.target.abilities.storage
        if contents is None and storage is not None:
            contents = storage.store(engine.function)
        return StoredEngine(dataclasses.replace(engine.spec, cache=None), contents)

    def engine(self, example: Example, *, is_due: bool) -> Engine | Fault:
        """Restores the engine: now if it `is_due`, and otherwise in its first call."""
        storage = self.spec.target.abilities.storage
        if self.contents is None or storage is None:
            return build(example.region(), self.spec)
        restored = functools.cache(
            functools.partial(storage.restore, self.contents, example.weights)
        )
        try:
            function = restored() if is_due else lambda *inputs: restored()(*inputs)
        except Exception as error:
            return Fault.raised("lower", error)
        return Engine(self.spec, function, restored_from=self.contents)
