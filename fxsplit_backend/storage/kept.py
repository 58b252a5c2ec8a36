"""Keeps a trace and its graph in the cache, for the next run of the program.

A file is named by a key, of all that no guard covers, and by the time at which it was made. Its
engines are references to the cache's entries.
"""

import atexit
import contextlib
import dataclasses
import logging
import pickle
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fxsplit_backend._torch import pickling
from fxsplit_backend._torch.reuse import torch_settings
from fxsplit_backend.files.cache import ENTRY, UNFINISHED, Cache, key_of
from fxsplit_backend.files.places import Place, note_place, place_of
from fxsplit_backend.files.private import Untrusted, private_folder
from fxsplit_backend.options import OF_SERVING, Options
from fxsplit_backend.runtime.events import working
from fxsplit_backend.runtime.graph import CompiledGraph, StoredGraph
from fxsplit_backend.storage.graphs import ENGINES, Valid, dump_stored, load_graph, surroundings
from fxsplit_backend.storage.verdicts import new_verdicts, take_verdicts
from fxsplit_backend.targets.registry import constructor_of

#: Of one key, so many files that this process does not use may stay. A miss has to read them all.
_MOST_UNUSED = 8
#: Of arrays that are in no entry of the cache.
_MOST_BYTES = 16 << 20
#: What pickling raises, also if another thread changes a set meanwhile.
UNSTORABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError)
NOT_KEPT = "It is not kept for the next run, since"
UNSEEN = "nothing would show an edit to {}"

_log = logging.getLogger(__name__)
_mapped = weakref.WeakValueDictionary[tuple[Cache, str], np.ndarray]()
_files = weakref.WeakKeyDictionary[CompiledGraph, "KeptFile"]()


class Unkept(Exception):
    """Says why something cannot be kept, as in "it calls ..."."""


@dataclass(frozen=True)
class Kept:
    """`trace` is for its owner to read, and `warnings` were given while it was made.

    `entries` are the keys in the cache that the graph's engines need, and `verdicts` has what
    their checks have shown since the graph was written.
    """

    trace: bytes
    warnings: Sequence[str]
    graph: bytes | None = None
    valid: Valid = Valid.TRACES
    entries: Collection[str] = ()
    verdicts: bytes = b""

    def with_graph(self, graph: CompiledGraph) -> "Kept":
        """Leaves out what came of one run's timings, faults or data, and what was not planned for
        the engines that the key names."""
        stored, entries, sizes = graph.store(only_cached=True), set[str](), list[int]()

        def shelve(array: np.ndarray) -> Any:
            if place := place_of(array):
                entries.add(place.key)
                return place
            sizes.append(array.nbytes)
            if sum(sizes) > _MOST_BYTES:
                raise Unkept
            return pickle.dumps(np.asarray(array))

        def holding(part: StoredGraph, valid: Valid) -> Kept:
            data = dump_stored(graph, part, shelve)
            return Kept(self.trace, self.warnings, data, valid, entries)

        if graph.has_moved or not graph.target_names().issubset(ENGINES):
            return holding(StoredGraph(stored.notes), Valid.TRACES)
        plan = dataclasses.replace(
            stored, engines={}, calibration=None, is_raced=False, beats_eager=False
        )
        if graph.captured.options.precision is None:
            with contextlib.suppress(Unkept):
                return holding(dataclasses.replace(plan, engines=stored.engines), Valid.ENGINES)
        sizes.clear()
        return holding(plan, Valid.PLANS)

    def load_graph(self, options: Options) -> CompiledGraph:
        """Without its engines and their verdicts if an entry is lost, or others may replace one."""
        assert self.graph is not None
        cache, found = options.cache, dict[str, Any]()
        folder = private_folder(cache.folder) if cache and self.valid is Valid.ENGINES else None
        if cache and folder and folder.lies_in_a_private_one():
            found = {key: _entry(cache, key) for key in self.entries}
        if len(found) < len(self.entries) or any(entry is None for entry in found.values()):
            return load_graph(self.graph, options, min(self.valid, Valid.PLANS))

        def unshelve(key: Place | bytes) -> Any:
            if isinstance(key, bytes):
                return pickle.loads(key)
            array = note_place(key.array_in(found[key.key]), key.key, key.offset)
            weakref.finalize(array, id, found[key.key]).atexit = False  # Keeps it in `_mapped`.
            return array

        graph = load_graph(self.graph, options, self.valid, unshelve)
        if self.verdicts:
            take_verdicts(graph, pickling.loads(self.verdicts))
        return graph


def _entry(cache: Cache, key: str) -> np.ndarray | None:
    """Graphs share packed weights, which are mapped and checked once."""
    if (entry := _mapped.get((cache, key))) is None and (entry := cache.get(key)) is not None:
        _mapped[cache, key] = entry
    return entry


class Shelf:
    """The files of one key. Raises Unkept if the options leave no safe place or no key for any."""

    def __init__(self, options: Options, parts: Sequence[Any]) -> None:
        if options.cache is None or (folder := private_folder(options.cache.folder)) is None:
            raise Unkept
        self._cache, self._folder = options.cache, folder
        facts = surroundings(set(ENGINES)), _of_options(options), torch_settings()
        self.key = key_of([*facts, *parts])

    def files(self, without: Collection[str] = ()) -> Iterator["KeptFile"]:
        """The oldest first, so that a call gets the trace that served it in the first run."""
        for name in (name for name in self._names() if name not in without):
            if kept := self.read(name):
                yield KeptFile(self, name, kept)

    def read(self, name: str) -> Kept | None:
        try:
            kept: Kept = pickle.loads(self._folder.read(name))
            return kept
        except FileNotFoundError:
            pass
        except OSError as error:
            self._complain(error)
            with contextlib.suppress(OSError):
                self._folder.remove(name)
        return None

    def new_file(self, kept: Kept) -> "KeptFile":
        return KeptFile(self, f"{self.key}-{time.time_ns():020}{ENTRY}", kept)

    def write(self, name: str, kept: Kept) -> None:
        try:
            if len(contents := pickle.dumps(kept)) <= self._cache.max_bytes:
                self._folder.write(name, contents, UNFINISHED)
                self._cache.trim()
        except OSError as error:
            self._complain(error)

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._folder.touch(name)

    def make_room(self, in_use: Collection[str]) -> None:
        others = set(self._names()).difference(in_use)
        if len(others) > _MOST_UNUSED:
            latest = [path.name for path, _ in self._cache.entries() if path.name in others]
            for name in latest[_MOST_UNUSED:]:
                with contextlib.suppress(OSError):
                    self._folder.remove(name)

    def _names(self) -> list[str]:
        try:
            return [name for name in self._folder.names() if name.startswith(self.key)]
        except OSError as error:
            self._complain(error)
            return []

    def _complain(self, error: OSError) -> None:
        self._cache.warn_once(
            "trusting" if isinstance(error, Untrusted) else "writing",
            f"A trace cannot be kept in {self._folder.path} ({error.strerror or error}), so it is "
            "made anew. Delete that folder, or set cache_dir to another one or to None.",
        )


class KeptFile:
    def __init__(self, shelf: Shelf, name: str, kept: Kept) -> None:
        self.shelf, self.name, self.kept = shelf, name, kept

    def serves(self, graph: CompiledGraph | None) -> None:
        """From now on `keep` writes the graph here."""
        self.shelf.touch(self.name)
        if graph is not None:
            self.kept = Kept(self.kept.trace, self.kept.warnings)
            _files[graph] = self


@working("checks")
def keep(graph: CompiledGraph, *, if_built: bool = False) -> None:
    """Writes it as it is now, if it has a file; or only if it has built an engine to keep."""
    if (file := _files.get(graph)) is None or (if_built and not _has_built(graph)):
        return
    try:
        file.shelf.write(file.name, file.kept.with_graph(graph))
    except (Unkept, *UNSTORABLE):
        _log.info("A graph cannot be kept for the next run", exc_info=True)


@atexit.register
def _keep_verdicts() -> None:
    """So that the next run need not repeat this one's checks. It takes milliseconds."""
    for graph, file in list(_files.items()):
        with contextlib.suppress(*UNSTORABLE):
            if (
                not graph.has_moved
                and (verdicts := new_verdicts(graph))
                and (kept := file.shelf.read(file.name))
            ):
                file.shelf.write(
                    file.name, dataclasses.replace(kept, verdicts=pickling.dumps(verdicts))
                )


def _has_built(graph: CompiledGraph) -> bool:
    tables = (table for acc in graph.acc_pieces() for table in acc.builder.tables().values())
    engines = [variant.engine for table in tables for variant in table.variants]
    is_new = any(engine.is_cached and engine.restored_from is None for engine in engines)
    return is_new and graph.captured.options.precision is None


def _of_options(options: Options) -> list[Any]:
    """Raises Unkept for an option that brings code of the user's."""
    targets = () if options.targets == "auto" else options.targets
    made: Any = list(map(constructor_of, targets))
    is_ours = all(each and each["module"].startswith("fxsplit_backend.") for each in made)
    if options.operator_support is not None or not is_ours:
        raise Unkept("its options have a target or an operator_support of the program's own")
    plain = vars(options) | {"targets": made, "exclude_ops": sorted(options.exclude_ops)}
    return [item for item in plain.items() if item[0] not in OF_SERVING]
