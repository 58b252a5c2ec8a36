"""A placement as JSON. Loading reads the choices, and works out every figure again."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.devices import Device, by_logical_id, check_rate
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.figures import Figures
from fxsplit_backend.placement.mappings import as_latency
from fxsplit_backend.placement.prediction import Prediction
from fxsplit_backend.placement.strategies.aot_based import aot_based
from fxsplit_backend.placement.subject import Subject
from fxsplit_backend.placement.survey import survey

FORMAT = "fxsplit-placement"
SCHEMA = 1

Json = dict[str, Any]


class Settings(NamedTuple):
    """`latencies` is "rates", "measure" or "mapping"."""

    strategy: str
    latencies: str
    reuse_buffers: bool


def describe(figures: Figures, subject: Subject, cost: CostModel, settings: Settings) -> Json:
    ops = cost.workload.ops
    module_of = {op.name: op.module for op in ops if op.weights}
    model = {
        "name": subject.skeleton.name,
        "inputs": str(subject.call),
        "nodes": sum(len(op.names) for op in ops),
        "weight_bytes": cost.workload.weight_bytes(range(len(ops))),
        "fingerprint": subject.fingerprint,
    }
    partitions = [
        {**vars(part), "modules": list(dict.fromkeys(filter(None, map(module_of.get, part.nodes))))}
        for part in figures.partitions
    ]
    described = {
        "format": FORMAT,
        "schema": SCHEMA,
        "model": model,
        **settings._asdict(),
        "link_bytes_per_sec": float(cost.link_bytes_per_sec),
        "devices": [
            {**vars(device), "used_mem_bytes": figures.used_mem_bytes[id_]}
            for id_, device in cost.devices.items()
        ],
        "latency_sec": figures.latency_sec,
        "prediction": figures.prediction and _prediction(figures.prediction),
        "not_a_pipeline": figures.not_a_pipeline,
        "partitions": partitions,
        "node_latencies": cost.latencies
        and {op.name: latency for op, latency in zip(ops, cost.latencies, strict=True)},
    }
    plain: Json = json.loads(json.dumps(described))  # Lists for tuples, as a reader gets them.
    return plain


def _prediction(prediction: Prediction) -> Json:
    throughput = prediction.throughput_per_sec
    return {
        "stages": [{**vars(stage), "seconds": stage.seconds} for stage in prediction.stages],
        "replicas": prediction.replicas,
        "slowest_stage": prediction.slowest_stage,
        "seconds": prediction.seconds(),
        "throughput_per_sec": throughput if math.isfinite(throughput) else None,
    }


def read(path: Path) -> Json:
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PlacementError(f"{path} is not JSON, the one format that loads: {error}") from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise PlacementError(f"{path} is not a saved placement: its 'format' is not {FORMAT!r}")
    if saved.get("schema") != SCHEMA:
        raise PlacementError(
            f"{path} has schema version {saved.get('schema')!r}, and this fxsplit reads {SCHEMA}"
        )
    return saved


def restore(
    saved: Json, subject: Subject, path: os.PathLike[str]
) -> tuple[CostModel, Layout, Settings]:
    try:
        _check_same_model(saved["model"], subject)
        return _choices(saved, subject)
    except PlacementError as error:
        raise PlacementError(f"{path}: {error}") from None
    except KeyError as error:
        raise PlacementError(f"{path} is not a whole placement: it has no {error}") from None
    except TypeError as error:
        raise PlacementError(f"{path} has a value of the wrong type: {error}") from None


def _check_same_model(saved: Json, subject: Subject) -> None:
    if saved["inputs"] != str(subject.call):
        raise PlacementError(
            f"it was made for another model or other inputs: {saved['name']} on "
            f"({saved['inputs']}), and this is {subject.skeleton.name} on ({subject.call})"
        )
    if saved["fingerprint"] != subject.fingerprint:
        raise PlacementError(
            f"it was made for another model, a {saved['name']} of {saved['nodes']} nodes and "
            f"{saved['weight_bytes']} bytes of weights. The graph or the weights' shapes of this "
            f"{subject.skeleton.name} are different, as they may also be with another version of "
            "torch or of the model's code: place it again"
        )


def _choices(saved: Json, subject: Subject) -> tuple[CostModel, Layout, Settings]:
    settings = Settings(*(saved[key] for key in Settings._fields))
    if not all(map(isinstance, settings, (str, str, bool))):
        raise PlacementError(f"expected two words and true or false, not {settings._asdict()}")
    workload = survey(subject.traced, reuse_buffers=settings.reuse_buffers)
    keys = [field.name for field in dataclasses.fields(Device)]
    devices = by_logical_id([Device(**{key: d[key] for key in keys}) for d in saved["devices"]])
    check_rate("link_bytes_per_sec", saved["link_bytes_per_sec"])
    latencies = None
    if settings.latencies != "rates":
        latencies = [as_latency(op.name, saved["node_latencies"][op.name]) for op in workload.ops]
    cost = CostModel(workload, devices, saved["link_bytes_per_sec"], latencies)

    partition_of: dict[str, int] = {}
    devices_of: dict[int, list[int]] = {}
    for partition in saved["partitions"]:
        id_ = partition["partition_id"]
        if id_ in devices_of:
            raise PlacementError(f"there are two partitions {id_}")
        devices_of[id_] = partition["logical_device_ids"]
        for name in partition["nodes"]:
            if partition_of.setdefault(name, id_) != id_:
                raise PlacementError(f"node {name} is in partitions {partition_of[name]} and {id_}")
    for op in workload.ops:
        if op.name not in partition_of:
            raise PlacementError(f"node {op} is in no partition")
    return cost, aot_based(cost, partition_of, devices_of), settings
