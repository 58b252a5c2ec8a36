"""A placement for people: as text, and as the HTML report's page."""

import dataclasses
import io
from collections.abc import Iterable, Mapping

import rich.console
import rich.table
import rich.text

from fxsplit_backend.placement.stored import Json
from fxsplit_backend.placement.trace import Trace, module_of, name_of
from fxsplit_backend.report import words
from fxsplit_backend.report.nodes import describe_nodes
from fxsplit_backend.report.page import Drawing, Group, Page, Table

_SOURCES = {
    "rates": "estimated from FLOPs and bytes at the devices' rates",
    "measure": "measured",
    "mapping": "from the given latencies",
}


def text(placement: Json) -> str:
    lines = [f"{_title(placement)}: {_model(placement)}"]
    for table in _tables(placement):
        grid = rich.table.Table.grid(padding=(0, 2))
        for row in (table.columns, *table.rows):
            grid.add_row(*(rich.text.Text(words.printable(str(cell))) for cell in row))
        file = io.StringIO()
        rich.console.Console(file=file, width=10_000, color_system=None, force_jupyter=False).print(
            grid
        )
        lines += ["", table.title, *(f"  {line}" for line in file.getvalue().splitlines())]
    return "\n".join(words.printable(line).rstrip() for line in [*lines, "", *_outlook(placement)])


def page(placement: Json, traced: Trace) -> Page:
    partition_of = {n: p["partition_id"] for p in placement["partitions"] for n in p["nodes"]}
    members: dict[int, list[str]] = {}
    for node in traced.nodes:
        members.setdefault(partition_of[name_of(node)], []).append(node.name)
    ids = [device["logical_id"] for device in placement["devices"]]
    prediction = placement["prediction"]
    slowest = (
        prediction["stages"][prediction["slowest_stage"]]["partition_ids"] if prediction else ()
    )
    groups = [
        Group(
            _devices(placement, partition),
            f"partition {partition['partition_id']}"
            + ", in the slowest stage" * (partition["partition_id"] in slowest),
            members[partition["partition_id"]],
            colour=ids.index(partition["logical_device_ids"][0]),
            facts=_figures(placement, partition),
        )
        for partition in sorted(placement["partitions"], key=lambda p: p["bfs_level"])
    ]
    changes: dict[str, Json] = {node.name: {} for node in traced.inputs}
    changes |= {node.name: {"kind": "weight"} for node in traced.weights}
    changes |= {node.name: {"module": module_of(node), "flops": None} for node in traced.nodes}
    described, sources = describe_nodes(traced.graph.graph)
    nodes = [node | changes[node["name"]] for node in described if node["name"] in changes]
    drawing = Drawing(placement["model"]["name"], nodes, sources, groups)
    summary = [f"{_model(placement)}.", *_outlook(placement)]
    tables = _tables(_with_every_layer(placement, traced), members)
    return Page(_title(placement), summary, [drawing], tables, leading=len(tables))


def _with_every_layer(placement: Json, traced: Trace) -> Json:
    """A partition's `modules` are those with weights. One that has none is given its others."""
    modules = {name_of(node): module_of(node) for node in traced.nodes}
    partitions = [
        each | {"modules": each["modules"] or [*filter(None, map(modules.get, each["nodes"]))]}
        for each in placement["partitions"]
    ]
    return {**placement, "partitions": partitions}


def _figures(placement: Json, partition: Json) -> dict[str, str]:
    """As in the table that has a row for it."""
    if _has_a_stage_for_each(placement):
        stages = placement["prediction"]["stages"]
        [stage] = (each for each in stages if partition["partition_id"] in each["partition_ids"])
        return {"memory": words.size(stage["used_mem_bytes"]), "time": _time(stage["seconds"])}
    own = words.size(partition["used_mem_bytes"]), _time(partition["latency_sec"])
    return dict(zip(("own memory", "own time"), own, strict=True))


def _has_a_stage_for_each(placement: Json) -> bool:
    prediction = placement["prediction"]
    return bool(prediction) and len(prediction["stages"]) == len(placement["partitions"])


def _title(placement: Json) -> str:
    return f"Placement of {placement['model']['name']}"


def _model(placement: Json) -> str:
    model, devices = placement["model"], placement["devices"]
    used = {id_ for part in placement["partitions"] for id_ in part["logical_device_ids"]}
    return (
        f"{words.count_of(model['nodes'], 'node')} and {words.size(model['weight_bytes'])} of "
        f"weights on {len(used)} of {words.count_of(len(devices), 'device')}, "
        f"by {placement['strategy']}"
    )


def _tables(placement: Json, members: Mapping[int, list[str]] | None = None) -> list[Table]:
    """Stages if it is a pipeline, and partitions unless they are the same thing. `members` has the
    drawn nodes of each partition."""
    prediction, partitions = placement["prediction"], placement["partitions"]

    def leading_to(table: Table, rows: Iterable[Iterable[int]]) -> Table:
        selects = [[(0, n) for id_ in row for n in (members or {}).get(id_, ())] for row in rows]
        return dataclasses.replace(table, selects=selects)

    tables = []
    if not _has_a_stage_for_each(placement):
        tables.append(leading_to(_partitions(placement), ([p["partition_id"]] for p in partitions)))
    if prediction:
        held = [stage["partition_ids"] for stage in prediction["stages"]]
    else:
        ids = (device["logical_id"] for device in placement["devices"])
        held = [
            [p["partition_id"] for p in partitions if i in p["logical_device_ids"]] for i in ids
        ]
    return [*tables, leading_to(_stages(placement) if prediction else _memory(placement), held)]


def _partitions(placement: Json) -> Table:
    rows = [
        (
            partition["partition_id"],
            _devices(placement, partition),
            partition["bfs_level"],
            ", ".join(map(str, partition["parents"])) or "-",
            len(partition["nodes"]),
            words.size(partition["used_mem_bytes"]),
            _time(partition["latency_sec"]),
            _span(partition["modules"] or partition["nodes"]),
        )
        for partition in placement["partitions"]
    ]
    columns = (
        "partition",
        "device",
        "level",
        "parents",
        "nodes",
        "own memory",
        "own time",
        "holds",
    )
    return Table("Partitions", columns, rows)


def _stages(placement: Json) -> Table:
    partitions = {partition["partition_id"]: partition for partition in placement["partitions"]}
    memory = {d["logical_id"]: d["available_mem_bytes"] for d in placement["devices"]}
    rows, slowest = [], placement["prediction"]["slowest_stage"]
    for index, stage in enumerate(placement["prediction"]["stages"]):
        own = [partitions[id_] for id_ in stage["partition_ids"]]
        nodes = [name for partition in own for name in partition["nodes"]]
        available = min(memory[id_] for id_ in stage["logical_device_ids"])
        rows.append(
            (
                index,
                _devices(placement, stage),
                len(nodes),
                _share(stage["used_mem_bytes"], available),
                words.size(stage["received_bytes"]),
                _time(stage["seconds"]) + " (slowest)" * (index == slowest),
                _span([path for partition in own for path in partition["modules"]] or nodes),
            )
        )
    columns = "stage", "device", "nodes", "memory", "receives", "time", "holds"
    note = (
        "A stage's memory includes the tensors that pass through it, and its time their transfer."
    )
    return Table("Stages", columns, rows, note)


def _memory(placement: Json) -> Table:
    rows = [
        (
            device["name"],
            device["logical_id"],
            _share(device["used_mem_bytes"], device["available_mem_bytes"]),
        )
        for device in placement["devices"]
    ]
    return Table("Devices", ("device", "logical id", "memory"), rows)


def _outlook(placement: Json) -> list[str]:
    prediction = placement["prediction"]
    lines = [
        f"Times are for one call on ({placement['model']['inputs']}), "
        f"{_SOURCES.get(placement['latencies'], placement['latencies'])}.",
        f"Latency along the critical path: {_time(placement['latency_sec'])}.",
    ]
    if not prediction:
        return [*lines, f"It cannot run as a pipeline: {placement['not_a_pipeline']}."]
    ranks = words.count_of(len(prediction["stages"]) * prediction["replicas"], "rank")
    return [
        *lines,
        f"As a pipeline on {ranks}: latency {_time(prediction['seconds'])}, throughput "
        f"{words.rate(prediction['throughput_per_sec'])} a second, slowest stage "
        f"{prediction['slowest_stage']}.",
    ]


def _devices(placement: Json, holder: Json) -> str:
    names = {device["logical_id"]: device["name"] for device in placement["devices"]}
    return ", ".join(names[id_] for id_ in holder["logical_device_ids"])


def _share(used: int, available: int) -> str:
    return f"{words.size(used)} of {words.size(available)}"


def _span(names: list[str]) -> str:
    return names[0] if len(set(names)) == 1 else f"{names[0]} ... {names[-1]}"


def _time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"
