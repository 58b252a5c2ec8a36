"""Keeps all that plain `torch.compile` makes of Dynamo's graph, under a key of that graph."""

import logging
import pickle
from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend._torch.calls import current_model
from fxsplit_backend._torch.fakes import Incomparable
from fxsplit_backend._torch.reuse import SizeConditions, all_that_aot_autograd_reads, unseen_code
from fxsplit_backend._torch.strides import drop_stride_guards
from fxsplit_backend.errors import warn
from fxsplit_backend.graph.values import CACHE
from fxsplit_backend.options import Options
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.storage.kept import UNSEEN, Kept, Shelf, Unkept

_log = logging.getLogger(__name__)
#: The files that this process has read or made. It reads none of them again, so that threads which
#: compile one graph at once go on to share it.
_taken: set[str] = set()


class Reuse:
    """For the graph being compiled. `find` comes first. `why_not` says why it is not kept."""

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        options: Options,
        returned: Collection[int] | None,
    ) -> None:
        self._returned = None if returned is None else sorted(returned)
        self._graph, self._inputs, self._options = graph, inputs, options
        self._shelf: Shelf | None = None
        self.why_not = ""

    def find(self) -> CompiledGraph | None:
        """The trace under way gets the guards on sizes that the graph was compiled under."""
        try:
            shelf = self._shelf = self._shelf_for_graph()
        except (Incomparable, Unkept) as error:
            self.why_not = str(error)
            return None
        for file in shelf.files(without=_taken):
            guards, conditions = pickle.loads(file.kept.trace)
            if not (self._sizes.add(guards) and self._sizes.now() == conditions):
                continue
            try:
                compiled = file.kept.load_graph(self._options)
            except Exception:  # The graph can be compiled again, whatever is missing.
                _log.info("A kept graph cannot be loaded", exc_info=True)
                continue
            placeholders = compiled.captured.graph.graph.find_nodes(op="placeholder")
            if caches := [i for i, node in enumerate(placeholders) if CACHE in node.meta]:
                drop_stride_guards(self._graph, caches)
            compiled.was_traced_now()
            for message in file.kept.warnings:
                warn(message)
            file.serves(compiled)
            _taken.add(file.name)
            return compiled
        return None

    def _shelf_for_graph(self) -> Shelf:
        if self._options.cache is None or _torch.compile_context() is None:
            raise Unkept
        if name := unseen_code(self._graph):
            raise Unkept(UNSEEN.format(name))
        parts = [*all_that_aot_autograd_reads(self._graph, self._inputs), *current_model()]
        self._sizes = sizes = SizeConditions(self._graph)
        ending = _torch.graph_break_after(self._graph)
        ending = ending and (ending.reason, [(f.filename, f.lineno) for f in ending.user_stack])
        return Shelf(
            self._options, [*parts, sizes.now(), sizes.of_dynamo(), ending, self._returned]
        )

    def offer(self, compiled: CompiledGraph, warnings: Sequence[str]) -> None:
        """Gives a graph that was not found a file, if it can have one."""
        if (shelf := self._shelf) is None or compiled.captured.convention is None:
            return
        try:
            trace = pickle.dumps((self._sizes.added(), self._sizes.now()))
        except Incomparable:
            return
        if any(file.kept.trace == trace and file.name in _taken for file in shelf.files()):
            return
        (file := shelf.new_file(Kept(trace, warnings))).serves(compiled)
        _taken.add(file.name)
        shelf.make_room(_taken)
