"""The result of `place`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fxsplit_backend.files.whole import write_whole
from fxsplit_backend.placement import stored, views
from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.figures import figures_of
from fxsplit_backend.placement.packing import call_of
from fxsplit_backend.placement.stored import Settings
from fxsplit_backend.placement.subject import Subject

if TYPE_CHECKING:
    from fxsplit_backend.placement.pipeline import Pipeline

_SUFFIXES = (".json", ".html", ".txt")


class Placement:
    """A model's partitions on their devices. `place` and `Placement.load` make one.

    `latency_sec` is the critical path over partitions and transfers, and `used_mem_bytes` is by
    logical id. `prediction` is None if this is no pipeline, and then `not_a_pipeline` says why.
    """

    def __init__(
        self,
        subject: Subject,
        cost: CostModel,
        layout: Layout,
        settings: Settings,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._subject, self._cost, self._layout = subject, cost, layout
        self._settings, self._options = settings, options
        self.devices = tuple(cost.devices.values())
        self._figures = figures = figures_of(subject, cost, layout)
        self.partitions, self.latency_sec = figures.partitions, figures.latency_sec
        self.used_mem_bytes = figures.used_mem_bytes
        self.prediction, self.not_a_pipeline = figures.prediction, figures.not_a_pipeline

    def pipeline(
        self,
        microbatches: int = 1,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        timeout_sec: float = 600.0,
    ) -> "Pipeline":
        """This rank's stage, to be called like the model. Every rank must make one.

        `options` are the backend's. A rank that waits `timeout_sec` for another raises an error.
        """
        from fxsplit_backend.placement.pipeline import Pipeline  # Planning needs no distributed.

        if self.prediction is None:
            raise PlacementError(f"this placement cannot run as a pipeline: {self.not_a_pipeline}")
        return Pipeline(
            self._subject,
            self._cost.devices,
            self._layout,
            self.prediction,
            microbatches=microbatches,
            checkpoint=checkpoint,
            options=self._options if options is None else options,
            timeout_sec=timeout_sec,
        )

    def to_dict(self) -> dict[str, Any]:
        return stored.describe(self._figures, self._subject, self._cost, self._settings)

    def to_html(self) -> str:
        return views.page(self.to_dict(), self._subject.traced).html()

    def __str__(self) -> str:
        return views.text(self.to_dict())

    def save(self, path: str | os.PathLike[str]) -> None:
        """As .json, which `load` reads, as .html or as .txt. A reader never sees half a file."""
        path = checked_path(path)
        content = {
            ".json": lambda: json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n",
            ".html": self.to_html,
            ".txt": lambda: f"{self}\n",
        }[path.suffix.lower()]()
        write_whole(path, content)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: nn.Module,
        args: Any,
        *,
        kwargs: Mapping[str, Any] | None = None,
    ) -> "Placement":
        """A saved placement, for the model and the shapes of arguments that it was made for."""
        saved = stored.read(Path(path).expanduser())
        subject = Subject.of(model, call_of(args, kwargs)[0])
        return cls(subject, *stored.restore(saved, subject, Path(path)))


def checked_path(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() not in _SUFFIXES:
        raise PlacementError(f"{path.name!r} must end in one of {', '.join(_SUFFIXES)}")
    return path
