"""Runs a placement on `torch.distributed.pipelining`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.fx import Node

from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.graph.values import value_of
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.placement.alignment import carry_over
from fxsplit_backend.placement.checkpoint import Checkpoint, load_weights
from fxsplit_backend.placement.cost import Layout
from fxsplit_backend.placement.devices import Device, check_rate
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.microbatches import Batch
from fxsplit_backend.placement.packing import Call, Packing, Shape, call_of
from fxsplit_backend.placement.prediction import Prediction
from fxsplit_backend.placement.ranks import Rank
from fxsplit_backend.placement.stage import StageGraph, StageModule
from fxsplit_backend.placement.subject import Subject
from fxsplit_backend.placement.survey import runs_of
from fxsplit_backend.placement.trace import Trace, trace

#: Each shape of input has a schedule, with its own engines and receive buffers.
_SHAPES_KEPT = 8

T = TypeVar("T")


@dataclass(frozen=True)
class _Prepared:
    """All that calls of one shape need. `shapes` and `dims` describe the whole batch's results."""

    batch: Batch
    schedule: ScheduleGPipe
    results: Packing
    shapes: list[Shape]
    dims: list[int | None]


class Pipeline:
    """Every rank calls it as it would the model. The first rank's arguments are the ones used.

    The last rank gets the model's result, and the others None. It computes no gradients.
    """

    def __init__(
        self,
        subject: Subject,
        devices: Mapping[int, Device],
        layout: Layout,
        prediction: Prediction,
        *,
        microbatches: int,
        checkpoint: str | os.PathLike[str] | None,
        options: Mapping[str, Any] | None,
        timeout_sec: float,
    ) -> None:
        if isinstance(microbatches, bool) or not isinstance(microbatches, int) or microbatches < 1:
            raise PlacementError(f"microbatches must be 1 or more, not {microbatches!r}")
        check_rate("timeout_sec", timeout_sec)
        parse_options(options)
        self._subject, self._microbatches, self._options = subject, microbatches, options
        number = {p: n for n, stage in enumerate(prediction.stages) for p in stage.partition_ids}
        stages = [number[partition] for partition in layout.partition_of]
        runs = runs_of(subject.traced)
        self._stage_of = {n: stage for run, stage in zip(runs, stages, strict=True) for n in run}
        self._prepared: dict[Call, _Prepared] = {}
        self._weights: dict[str, Tensor] = {}
        self._failure: str | None = None

        self._rank = rank = Rank(prediction, devices, timeout_sec)
        with self._talking():
            plans = rank.from_all((subject.fingerprint, stages, microbatches))
        if any(plan != plans[0] for plan in plans):
            raise PlacementError(
                "the ranks have different placements or microbatches. Measured latencies differ "
                "from rank to rank: place once, save the placement, and load it on every rank"
            )
        self._checkpoint = self._together(lambda: Checkpoint(checkpoint) if checkpoint else None)
        self._together(lambda: self._stage_graph(subject.traced))
        subject.skeleton.keep_only(self._weights)

    @property
    def stage(self) -> int:
        """The index of this rank's stage."""
        return self._rank.stage

    @property
    def is_last(self) -> bool:
        return self._rank.stage == self._rank.stages - 1

    def state_dict(self) -> dict[str, Tensor]:
        """The weights that this rank holds, by their names in the model."""
        return dict(self._weights)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._failure is not None:
            raise FxsplitError(f"the pipeline stopped in an earlier call: {self._failure}")
        call, inputs = call_of(args, kwargs)
        with self._talking():
            call = self._rank.from_first(call)
        prepared = self._prepared.pop(call, None) or self._together(lambda: self._prepare(call))
        self._prepared[call] = prepared
        if len(self._prepared) > _SHAPES_KEPT:
            del self._prepared[next(iter(self._prepared))]

        # Receive buffers outlive the call, so they must not be inference tensors.
        with self._talking(), torch.inference_mode(False), torch.no_grad():
            stacked = prepared.batch.stacked(inputs) if self.stage == 0 else []
            results = prepared.schedule.step(*stacked)
            if not self.is_last:
                return None
            joined = prepared.batch.joined(results, prepared.shapes, prepared.dims)
        return prepared.results.fill(joined)

    def _prepare(self, call: Call) -> _Prepared:
        rank, batch = self._rank, Batch(call, self._microbatches)
        whole = self._trace(call)
        micro = whole if batch.count == 1 else self._trace(batch.microbatch)
        dims = batch.result_dims(whole, micro)
        graph = self._stage_graph(micro)
        is_first = self.stage == 0
        module = StageModule(
            graph,
            self._weights
            | {name: value.to(rank.device) for name, value in micro.constants.items()},
            self._options,
            device=rank.device,
            wire=rank.wire,
            is_first=is_first,
            is_last=self.is_last,
        )
        stage = PipelineStage(
            module,
            rank.stage,
            rank.stages,
            rank.wire,
            input_args=_examples(graph.entering, stacked=is_first),
            output_args=_examples(graph.leaving, stacked=self.is_last),
            group=rank.group,
        )
        shapes = [Shape.of(value_of(node)) for node in whole.outputs]
        return _Prepared(batch, ScheduleGPipe(stage, batch.count), whole.results, shapes, dims)

    def _trace(self, call: Call) -> Trace:
        subject = self._subject
        traced = subject.traced if call == subject.call else trace(subject.skeleton, call)
        traced.check_runnable()
        return traced

    def _stage_graph(self, traced: Trace) -> StageGraph:
        """Also loads those of its weights that the rank lacks."""
        subject, rank = self._subject, self._rank
        stage_of = carry_over(subject.traced, self._stage_of, traced)
        graph = StageGraph(traced, stage_of, rank.stage, rank.stages)
        missing = graph.weights - self._weights.keys() - traced.constants.keys()
        with torch.inference_mode(False):
            self._weights |= load_weights(subject.skeleton, missing, self._checkpoint, rank.device)
        return graph

    def _together(self, step: Callable[[], T]) -> T:
        """A step that is refused on one rank is refused on all, or the others would wait."""
        try:
            result = step()
        except PlacementError as refusal:
            with self._talking():
                self._rank.from_all(f"rank {self._rank.number}: {refusal}")
            raise
        with self._talking():
            refusals = [found for found in self._rank.from_all(None) if found]
        if refusals:
            raise PlacementError(refusals[0])
        return result

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """After an error here the ranks are out of step. Hanging up tells the others at once."""
        try:
            yield
        except RuntimeError as error:
            cause = error.__cause__ or error  # The schedule wraps what a stage raises.
            what = "failed" if error.__cause__ else "lost another rank, which died or timed out"
            self._failure = f"rank {self._rank.number} (stage {self.stage}) {what}: {cause}"
            self._rank.group.abort()
            raise FxsplitError(self._failure) from error


def _examples(nodes: list[Node], *, stacked: bool) -> tuple[Tensor, ...]:
    return tuple(
        torch.empty((1,) * stacked + tuple(value.shape), dtype=value.dtype, device="meta")
        for value in map(value_of, nodes)
    )
