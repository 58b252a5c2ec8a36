"""`save` and `load`."""

import functools
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn import Module

from fxsplit_backend._torch import pickling
from fxsplit_backend.errors import FxsplitError, warn
from fxsplit_backend.serving import architecture, archive
from fxsplit_backend.serving.accelerator import Accelerator
from fxsplit_backend.serving.modules import accelerator_of, attach, models_in
from fxsplit_backend.serving.traces import LoadedTrace
from fxsplit_backend.storage.graphs import Valid, load_graph, still_valid, surroundings
from fxsplit_backend.storage.options import dump_options, load_options

#: Giving `load` other values of these changes no plan and no engine.
_OF_SERVING = {"on_miss", "on_error", "verify", "cache_dir", "cache_max_bytes", "repro_dir"}
_OF_SERVING |= {"nvtx", "profiler", "report"}
_AGAIN = {
    Valid.OPTIONS: "traces and compiles the model again, with the saved options",
    Valid.TRACES: "plans and compiles the saved graphs again",
    Valid.PLANS: "compiles the saved pieces again",
}


def save(thing: Any, path: str | os.PathLike[str]) -> None:
    """Write all that has been compiled for an accelerated `thing`. The file has no checkpoint."""
    models = models_in(thing)
    accelerators = [found for found in map(accelerator_of, models) if found is not None]
    if len(accelerators) < len(models):
        raise FxsplitError(
            f"this {type(thing).__name__} has not been through accelerate() or load(), so there "
            "is nothing to save"
        )
    if not any(accelerator.traces or accelerator.skipped for accelerator in accelerators):
        raise FxsplitError(
            f"nothing has been compiled for this {type(thing).__name__} yet: call it under "
            "torch.no_grad(), inside warm_up(), before saving it"
        )
    with archive.writing(Path(path).expanduser()) as file:
        pairs = zip(models, accelerators, strict=True)
        file.header["models"] = [_describe(model, own, file) for model, own in pairs]
        graphs = [t.graph for a in accelerators for ts in a.traces.values() for t in ts if t.graph]
        file.header["surroundings"] = surroundings({n for g in graphs for n in g.target_names()})


def _describe(model: Module, accelerator: Accelerator, file: archive.Writer) -> dict[str, Any]:
    traces = []
    for key, trace in [(k, t) for k, ts in list(accelerator.traces.items()) for t in list(ts)]:
        try:
            traces.append((key, pickling.dumps(trace.stored(file.add))))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            warn(
                f"A trace of {key[0]} in {accelerator.name} is not saved, so a process that loads "
                f"the file will need to trace it: {error}."
            )
    body = np.frombuffer(pickle.dumps((traces, dict(accelerator.skipped))), np.uint8)
    return {
        "architecture": architecture.architecture_of(model),
        "options": dump_options(accelerator.given),
        "homes": architecture.homes_of(model),
        "code": architecture.code_of(model),
        "traces": file.add(body),
    }


def load(thing: Any, path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Any:
    """Accelerate `thing` with what `save` wrote, and return it. `options` go over the saved ones.

    This runs code from the file, as unpickling does, so load only files that you trust.
    """
    models, path, given = models_in(thing), Path(path).expanduser(), dict(options or {})
    try:
        file = archive.Archive(path)
        sections = _sections_for(models, file)
        merged = [load_options(section["options"], given) for section in sections]
    except (ValueError, ImportError) as error:
        raise FxsplitError(f"cannot load {path}: {error}") from None
    valid, changed = still_valid(file.header["surroundings"])
    for model, section in zip(models, sections, strict=True):
        then, now = section["code"], architecture.code_of(model)
        edited = [name for name in then | now if then.get(name) != now.get(name)]
        if edited and valid > Valid.OPTIONS:
            valid, changed = Valid.OPTIONS, [*changed, edited[0]]
    if valid is Valid.OPTIONS:  # Otherwise no call would ever reach an engine.
        merged = [{**each, "on_miss": given.get("on_miss", "compile")} for each in merged]
    accelerators = [Accelerator(type(m).__name__, o) for m, o in zip(models, merged, strict=True)]
    if valid >= Valid.TRACES:
        for model, section, accelerator in zip(models, sections, accelerators, strict=True):
            kept, asked = section["options"]["kept"], dump_options(given)["kept"]
            keys = given.keys() - _OF_SERVING  # One that JSON cannot hold may be another.
            same = all(key in asked and asked[key] == kept.get(key, ...) for key in keys)
            _fill(accelerator, model, section, file, valid if same else Valid.TRACES)
    if changed:
        warn(
            f"Since {path} was saved, {', '.join(dict.fromkeys(changed))} changed, so this "
            f"process {_AGAIN[valid]}. Save it anew for a quick start."
        )
    for model, accelerator in zip(models, accelerators, strict=True):
        attach(model, accelerator)
    return thing


def _sections_for(models: list[Module], file: archive.Archive) -> list[dict[str, Any]]:
    sections: list[dict[str, Any]] = file.header["models"]
    if len(sections) != len(models):
        raise ValueError(f"it is for an object with {len(sections)} model(s), not {len(models)}")
    for model, section in zip(models, sections, strict=True):
        if found := architecture.difference(
            section["architecture"], architecture.architecture_of(model)
        ):
            raise ValueError(f"it was made for another architecture: {found}")
    return sections


def _fill(
    accelerator: Accelerator,
    model: Module,
    section: Mapping[str, Any],
    file: archive.Archive,
    valid: Valid,
) -> None:
    homes = architecture.homes_of(model)
    renamed = {then: homes[kind] for kind, then in section["homes"].items() if kind in homes}
    graph_from = functools.partial(
        load_graph, options=accelerator.options, valid=valid, unshelve=file.array, renamed=renamed
    )
    traces, accelerator.skipped = pickle.loads(file.array(section["traces"]).data)
    for key, data in traces:
        try:
            stored = pickling.loads(data, renamed=renamed)
        except (ImportError, AttributeError) as error:
            warn(f"A saved trace of {key[0]} in {accelerator.name} cannot be used: {error}.")
        else:
            accelerator.traces[key].append(LoadedTrace(stored, graph_from))
