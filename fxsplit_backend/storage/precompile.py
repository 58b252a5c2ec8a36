"""What `torch.compile(...).aot_compile(...)` stores of a graph."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

from fxsplit_backend._torch.precompile import SerializableCallable
from fxsplit_backend.assembly import as_dynamo_calls_it, assemble
from fxsplit_backend.errors import FxsplitError, warn
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.runtime.events import GraphNotes
from fxsplit_backend.runtime.graph import CompiledGraph, StoredGraph
from fxsplit_backend.storage import graphs, migration
from fxsplit_backend.storage.options import dump_options, load_options

_FORMAT = 2


class Precompiled(SerializableCallable):
    """Its engines are stored too, if it has been called by then."""

    def __init__(
        self, function: Callable[..., Any], graph: CompiledGraph | None, options: Mapping[str, Any]
    ) -> None:
        self._function, self._graph, self._options = function, graph, options

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    @classmethod
    def serialize_compile_artifacts(cls, precompiled: "Precompiled") -> bytes:
        graph, options = precompiled._graph, dump_options(precompiled._options)
        if graph is None or graph.captured.convention is None:
            raise FxsplitError(
                "fxsplit stores only inference graphs of plain tensors, so call aot_compile under "
                "torch.no_grad()"
            )
        if options["missing"]:
            raise FxsplitError(f"fxsplit cannot store the option {options['missing'][0]!r}")
        then = graphs.surroundings(graph.target_names())
        mode = graph.captured.options.mode
        return pickle.dumps((_FORMAT, then, options, mode, graphs.dump_graph(graph)))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Precompiled":
        version, *parts = pickle.loads(data)
        if version > _FORMAT:
            raise FxsplitError(
                f"this has format {version}, from a later fxsplit; this one reads {_FORMAT}"
            )
        then, stored_options, mode, pickled = parts
        valid, changed = graphs.still_valid(then)
        if needed := [name for name in changed if name in ("torch", "Python")]:
            raise FxsplitError(
                f"this was compiled before {' and '.join(needed)} changed: call aot_compile again"
            )
        given = load_options(stored_options, {})
        options = parse_options(given, mode)
        if valid >= graphs.Valid.TRACES:
            graph = graphs.load_graph(pickled, options, valid)
        else:
            captured, stored = migration.captured_in(pickled, options)
            calibration = stored and graphs.calibration_from(stored)
            if version == 1:
                calibration = migration.calibration_in(pickled, given)
            graph = assemble(captured, StoredGraph(GraphNotes(captured), calibration=calibration))
        if changed:
            warn(
                f"Since this function was saved, {', '.join(changed)} changed, so its first call "
                "compiles its engines again. Save it anew for a quick start."
            )
        return cls(as_dynamo_calls_it(graph), graph, given)
