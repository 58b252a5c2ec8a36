"""`save` and `load`."""

import contextlib
import functools
import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn import Module

from fxsplit_backend._torch import pickling
from fxsplit_backend.errors import FxsplitError, warn
from fxsplit_backend.options import OF_SERVING
from fxsplit_backend.precision.graph_calibration import GraphCalibration
from fxsplit_backend.progress import waiting
from fxsplit_backend.serving import children
from fxsplit_backend.serving.accelerator import Accelerator, Settings
from fxsplit_backend.serving.history import FORWARD, LATER, Record, start_of
from fxsplit_backend.serving.modules import accelerator_of, attach, models_in
from fxsplit_backend.serving.replay import compile_again
from fxsplit_backend.serving.traces import LoadedTrace
from fxsplit_backend.storage import architecture, archive, migration
from fxsplit_backend.storage.graphs import Valid, dump_graph, load_graph, still_valid, surroundings
from fxsplit_backend.storage.options import dump_options, load_options
from fxsplit_backend.target import INTEGER_BITS

#: So many traces of each function are prepared by `load`: those that a first request is likely to
#: need, such as a prompt's and a step's.
_PREPARED = 2
_AGAIN = {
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
    children.join()
    if not any(each.traces or each.skipped or each.history.owed for each in accelerators):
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
    traces, dump = [], functools.partial(dump_graph, shelve=file.add)
    for key, trace in [(k, t) for k, ts in list(accelerator.traces.items()) for t in list(ts)]:
        try:
            traces.append((key, pickling.dumps(trace.stored(dump))))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            warn(
                f"A trace of {key[0]} in {accelerator.name} is not saved, so a process that loads "
                f"the file will need to trace it: {error}."
            )
    body = np.frombuffer(pickle.dumps((traces, dict(accelerator.skipped))), np.uint8)
    graphs = [t.graph for ts in list(accelerator.traces.values()) for t in list(ts) if t.graph]
    return {
        **accelerator.history.to_json(graphs, file.add),
        "architecture": architecture.architecture_of(model),
        "options": dump_options(accelerator.settings.options),
        "mode": accelerator.settings.mode,
        "dynamic": accelerator.settings.dynamic,
        "homes": architecture.homes_of(model),
        "code": architecture.code_of(model),
        "traces": file.add(body),
    }


def load(thing: Any, path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Any:
    """Accelerate `thing` with what `save` wrote, and return it. `options` go over the saved ones.

    This runs code from the file, as unpickling does, so load only files that you trust.
    """
    models, path, given = models_in(thing), Path(path).expanduser(), dict(options or {})
    with path.open("rb") as opened:
        with _refusing(path):
            file = archive.Archive(opened)
            sections = _sections_for(models, file)
            merged = [_settings_in(section, given) for section in sections]
        new = [Accelerator(type(m).__name__, o) for m, o in zip(models, merged, strict=True)]
        valid, changed = still_valid(file.header["surroundings"])
        with _refusing(path):
            each = zip(models, sections, new, strict=True)
            loaded = [_Loaded(*parts, file, valid, given) for parts in each]
    for model, accelerator in zip(models, new, strict=True):
        attach(model, accelerator)
    changed += [model.edited for model in loaded if model.edited]
    done = [model.compile_again() for model in loaded if not model.has_traces]
    if not done and valid < Valid.ENGINES:
        done = [f"This process {_AGAIN[valid]}, as they are first called."]
    if done:
        warn(
            f"Since {path} was saved, {', '.join(dict.fromkeys(changed)) or 'fxsplit'} changed. "
            f"{' '.join(done)} Save it anew for a quick start."
        )
    for accelerator in new:
        accelerator.history.tell_of_unmatched()
    return thing


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError) as error:
        raise FxsplitError(f"cannot load {path}: {error}") from None


def _sections_for(models: list[Module], file: archive.Archive) -> list[dict[str, Any]]:
    sections: list[dict[str, Any]] = file.header["models"]
    if len(sections) != len(models):
        raise ValueError(f"it is for an object with {len(sections)} model(s), not {len(models)}")
    for model, section in zip(models, sections, strict=True):
        if found := architecture.difference(
            section["architecture"], architecture.architecture_of(model)
        ):
            kind = type(model).__qualname__
            hint = f". To build a Hugging Face model as a {kind}, give fxsplit build --class {kind}"
            hint *= section["architecture"][0] != ["", kind] and _is_hugging_face(model)
            raise ValueError(f"it was made for another architecture: {found}{hint}")
    return sections


def _is_hugging_face(model: Module) -> bool:
    return type(model).__module__.startswith(("transformers.", "sentence_transformers."))


def _settings_in(section: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """The saved settings, with `given` over the options. Formats 1 and 2 have options alone."""
    others = {key: section[key] for key in ("mode", "dynamic") if key in section}
    return Settings(load_options(section["options"], given), **others)


class _Loaded:
    """Gives a model's accelerator what still holds of its section. The model stays untouched.

    Unless it `has_traces`, it needs `compile_again`. `edited` is what has changed in its code.
    """

    def __init__(
        self,
        model: Module,
        section: Mapping[str, Any],
        accelerator: Accelerator,
        file: archive.Archive,
        valid: Valid,
        given: Mapping[str, Any],
    ) -> None:
        self._model, self._section, self._accelerator = model, section, accelerator
        now, history = architecture.homes_of(model), accelerator.history
        self._renamed = {then: now[kind] for kind, then in section["homes"].items() if kind in now}
        self._records = [Record(**record) for record in section.get("calls", ())]
        self._reasons: list[str] = []
        self.edited: str | None = None
        self.has_traces = valid >= Valid.TRACES and file.format == archive.FORMAT
        if self.has_traces:
            self.edited = self._take_traces(file, valid if self._is_alike(given) else Valid.TRACES)
            self.has_traces = self.edited is None
        if file.format == 1:
            self._migrate(file)
        else:
            history.owed.update(section["owed"])
            self._reasons += ["an earlier load left them untraced"] * bool(history.owed)
            waiting = section["calibrations"] * (not self.has_traces) + section["unclaimed"]
            history.unclaimed = [GraphCalibration.from_json(each, file.read) for each in waiting]
            history.records = self._records if self.has_traces else []
        precisions = {each.precision for each in history.unclaimed}
        self._is_calibrated = accelerator.options.precision in precisions
        history.warns_of_unclaimed = self._is_calibrated and not self.has_traces

    def _is_alike(self, given: Mapping[str, Any]) -> bool:
        """An option that JSON cannot hold may be another."""
        kept, asked = self._section["options"]["kept"], dump_options(given)["kept"]
        keys = given.keys() - OF_SERVING
        return all(key in asked and asked[key] == kept.get(key, ...) for key in keys)

    def _take_traces(self, file: archive.Archive, valid: Valid) -> str | None:
        """All of them, or none. Then it returns what has changed, as in "Model.forward"."""
        accelerator, renamed = self._accelerator, self._renamed
        then, now = self._section["code"], architecture.code_of(self._model)
        if edited := [name for name in then | now if then.get(name) != now.get(name)]:
            return edited[0]
        pickles, skipped = pickle.loads(file.read(self._section["traces"]).data)
        traces = []
        for key, data in pickles:
            try:
                traces.append((key, pickling.loads(data, renamed=renamed)))
            except (ImportError, AttributeError) as error:
                return f"code that {key[0]} uses ({error})"
        if function := next(filter(None, (t.guards.facts.edited() for _, t in traces)), None):
            return function
        options = accelerator.options
        unshelve = file.lasting(options.cache) if valid is Valid.ENGINES else None
        graph_from = functools.partial(
            load_graph, options=options, valid=valid, unshelve=unshelve, renamed=renamed
        )
        accelerator.skipped = skipped
        for key, stored in traces:
            accelerator.traces[key].append(trace := LoadedTrace(stored, graph_from))
            if valid is Valid.ENGINES and len(accelerator.traces[key]) <= _PREPARED:
                trace.prepare()
        return None

    def _migrate(self, file: archive.Archive) -> None:
        """Format 1 has only pickles, and describes no call."""
        history, options = self._accelerator.history, self._section["options"]["kept"]
        parts = dict(self._model.named_modules())
        self._reasons.append("a file of format 1 describes no calls")
        try:
            for frame, graph in migration.traces_in(file.read(self._section["traces"]).tobytes()):
                start = frame if frame in parts else start_of(frame, "", self._model)
                history.owed[start or LATER] += 1
                if graph and (found := migration.calibration_in(graph, options, file.read)):
                    history.unclaimed.append(found)
        except (pickle.UnpicklingError, AttributeError, LookupError, TypeError) as error:
            history.owed[FORWARD] += 1
            self._reasons.append(f"its traces, with any calibration, cannot be read ({error})")

    def compile_again(self) -> str:
        """With the accelerator attached. Returns what has been done, and what has not."""
        history, name = self._accelerator.history, self._accelerator.name
        precision = self._accelerator.options.precision
        is_shown = self._accelerator.options.progress
        with waiting(f"compiling {name}", "its saved traces no longer hold", is_shown=is_shown):
            reasons = compile_again(self._model, history, self._records, self._renamed)
        for key in self._accelerator.on_break:  # Putting the model back has detached its layers.
            self._accelerator.tell_of_break(key)
        reasons = self._reasons + reasons
        words = f"{name} goes on with the saved options{' and calibration' * self._is_calibrated}."
        if count := len(history.records):
            words += f" {count} call(s) of it have been compiled again, on made-up inputs."
            words += (
                " That starts the engines, which a process forked from now on cannot use."
                if precision in (None, *INTEGER_BITS)
                else f" Its engines wait for a real call, which decides what runs in {precision}."
            )
        if count := history.owed.total():
            words += (
                f" Up to {count} of its graphs may compile inside a later call, each once and "
                f"whatever on_miss says, since {'; '.join(reasons)}."
            )
        return words
