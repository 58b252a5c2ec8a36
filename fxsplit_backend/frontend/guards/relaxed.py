"""The guards that are relaxed on purpose. All others hold exactly as Dynamo made them."""

from types import CodeType
from typing import Any, NamedTuple

import torch

from fxsplit_backend._torch import guards, sources
from fxsplit_backend._torch.guards import Guard, GuardSet
from fxsplit_backend._torch.sources import ConstDictKeySource, Source, Values


class Relaxation(NamedTuple):
    """`where` is the function that relaxes it, and `test` shows that the results stay eager's."""

    what: str
    where: str
    test: str


RELAXATIONS = (
    Relaxation(
        "a symbolic size may be 1",
        "_torch.sizes_from_one.sizes_from_one",
        "test_a_size_of_one_keeps_its_meaning",
    ),
    Relaxation(
        "a KV cache may have any offset and outer strides",
        "_torch.strides.drop_stride_guards",
        "test_a_cache_is_seldom_copied",
    ),
    Relaxation(
        "a KV cache that a prompt extends may be blank",
        "kv_cache.nodes.lengths_from_zero",
        "test_a_model_that_treats_a_blank_cache_in_its_own_way_still_does",
    ),
    Relaxation(
        "an argument with odd strides may be given as a dense copy",
        "frontend.copyable.finding_copyable",
        "test_code_that_could_tell_a_copy_gets_the_argument_itself",
    ),
    Relaxation(
        "inference mode and its tensors count as no_grad and plain ones",
        "_torch.guards.without_autograds_keys",
        "test_inference_mode_shares_the_trace_of_no_grad",
    ),
    Relaxation(
        "the number of threads may change",
        "frontend.guards.relaxed.GlobalState",
        "test_the_number_of_threads_may_change",
    ),
    Relaxation(
        "a global dict of classes that is only looked up may gain and lose other entries",
        "frontend.guards.relaxed.with_registries_by_key",
        "test_a_registry_that_is_only_looked_up_may_change_elsewhere",
    ),
    Relaxation(
        "a weight may get Dynamo's marks for dynamic sizes",
        "frontend.guards.watch.Watch",
        "test_a_mark_on_a_weight_changes_no_result",
    ),
)


class GlobalState:
    """Dynamo's guard on torch's settings, for whichever number of threads the caller has.

    That number is there for the code that Inductor generates, which runs right with any.
    """

    def __init__(self, state: str) -> None:
        self._state, self._by_threads = state, dict[int, Any]()

    def guard(self) -> Any:
        if (threads := torch.get_num_threads()) not in self._by_threads:
            self._by_threads[threads] = guards.global_state_guard(self._state, num_threads=threads)
        return self._by_threads[threads]


def with_registries_by_key(whole: GuardSet, values: Values, code: CodeType) -> GuardSet:
    """Dynamo finds the entries of a dict of classes by position, which depends on what else the
    process has imported or built. `code` is the trace's, which may do so too."""
    if any("keys_getitem" in name for name in code.co_names):
        return whole
    registries = {source for source in whole.ordered if _is_registry(source, whole, values)}

    def by_key(source: Any) -> Source | None:
        is_entry = isinstance(source, sources.ITEMS) and source.base in registries
        if is_entry and isinstance(source.index, Source):
            return sources.item_source(source.base, values[source.index])
        return None

    def is_on_positions(guard: Guard) -> bool:
        is_length = guard.kind == "SEQUENCE_LENGTH" and guard.source in registries
        return is_length or _is_key(guard.source, registries)

    if not registries:
        return whole
    return whole.without(is_on_positions, registries).rewritten(sources.rewriter(by_key))


def _is_key(source: Any, registries: set[Source]) -> bool:
    return isinstance(source, ConstDictKeySource) and source.base in registries


def _is_registry(source: Source, whole: GuardSet, values: Values) -> bool:
    """Dynamo guards all the keys of a dict that is counted or iterated, or that lacks a key."""

    def is_a_class(key: Any) -> bool:
        return isinstance(key, type) or (isinstance(key, str) and key.startswith("<class '"))

    registry = values[source]
    if not sources.global_name(source) or not isinstance(registry, dict):
        return False
    if not registry or not all(map(is_a_class, dict.keys(registry))):
        return False
    if any(source.name in condition for condition in whole.shape_conditions()):
        return False
    bases = {getattr(guard.source, "base", None) for guard in whole.guards if _is_item(guard)}
    return source in bases and {g.kind for g in whole.guards if g.source == source} <= _OF_LOOKUPS


def _is_item(guard: Guard) -> bool:
    return isinstance(guard.source, sources.ITEMS)


_OF_LOOKUPS = {"TYPE_MATCH", "SEQUENCE_LENGTH", "NOT_PRESENT_IN_GENERIC_DICT", "HASATTR"}
_OF_LOOKUPS |= {"DICT_CONTAINS", "DICT_NOT_CONTAINS"}
