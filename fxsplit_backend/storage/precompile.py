"""What `torch.compile(...).aot_compile(...)` stores of a graph."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

from fxsplit_backend._torch.precompile import SerializableCallable
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.storage import graphs
from fxsplit_backend.storage.options import dump_options, load_options

_FORMAT = 1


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
        _, then, stored_options, mode, pickled = pickle.loads(data)
        valid, changed = graphs.still_valid(then)
        if valid < graphs.Valid.TRACES:
            raise FxsplitError(f"this was compiled before {' and '.join(changed)} changed")
        options = load_options(stored_options, {})
        graph = graphs.load_graph(pickled, parse_options(options, mode), valid)
        return cls(graphs.as_dynamo_calls_it(graph), graph, options)
