"""Works out what a layout comes to: its partitions, latency, memory and speed as a pipeline."""

from dataclasses import dataclass

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.partitions import Partition, partitions_of
from fxsplit_backend.placement.prediction import Prediction, predict
from fxsplit_backend.placement.subject import Subject


@dataclass(frozen=True)
class Figures:
    """A `Placement` has these as its attributes, and says what they mean."""

    partitions: tuple[Partition, ...]
    latency_sec: float
    used_mem_bytes: dict[int, int]
    prediction: Prediction | None
    not_a_pipeline: str | None


def figures_of(subject: Subject, cost: CostModel, layout: Layout) -> Figures:
    partitions, latency = partitions_of(cost, layout), cost.timing(layout).latency
    used = dict.fromkeys(cost.devices, 0) | cost.used(layout)
    try:
        subject.traced.check_runnable()
        return Figures(partitions, latency, used, predict(cost, layout), None)
    except PlacementError as reason:
        return Figures(partitions, latency, used, None, str(reason))
