"""Dynamo's cache of compiled frames: its limits, its history and the life of its entries."""

import atexit
import contextlib
import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import convert_frame, eval_frame, guards, pgo
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.symbolic_convert import InstructionTranslator

_DEFAULT_LIMIT = 8


def recompile_limit(default: int) -> int:
    """The user's, if they have set one."""
    limit: int = torch._dynamo.config.recompile_limit
    return default if limit == _DEFAULT_LIMIT else limit


def without_recompile_limits() -> contextlib.AbstractContextManager[None]:
    """They count the graphs of all models of a class, also of those that are gone."""
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    return torch._dynamo.config.patch(limits)


#: Keys in an entry's `id_matched_objs`. An entry counts towards `recompile_limit` only for frames
#: that hold the objects which it names there, and no frame holds these. Its guards are unaffected.
_DUPLICATE, _DISCARDED = "<duplicate>", "<discarded>"


def spare_one_recompile() -> None:
    """Have one of the earlier graphs of the frame being compiled not count towards its limit."""
    code = InstructionTranslator.current_tx().output.root_tx.f_code
    for entry in _debug_get_cache_entry_list(code):
        if _DUPLICATE not in (named := entry.guard_manager.id_matched_objs):
            entry.guard_manager.id_matched_objs = {**named, _DUPLICATE: weakref.ref(code)}
            return


@contextlib.contextmanager
def without_history() -> Iterator[None]:
    """Dynamo makes a size symbolic once it has seen two values, and limits a frame's compiles."""
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
    compiles = convert_frame.FRAME_COMPILE_COUNTER.copy()
    try:
        yield
    finally:
        pgo._CODE_STATE = sizes_seen
        convert_frame.FRAME_COMPILE_COUNTER.clear()
        convert_frame.FRAME_COMPILE_COUNTER.update(compiles)


def discard_graphs(backend: Callable[..., Any], was_tried: Callable[[CodeType], bool]) -> None:
    """Have Dynamo forget `backend`, and the frames that it was tried on and nobody else uses."""

    def is_ours(wrapper: Any) -> bool:
        return getattr(wrapper, "compiler_fn", None) is backend

    with compile_lock:
        for code in filter(None, [ref() for ref in convert_frame.input_codes.seen]):
            entries = _debug_get_cache_entry_list(code)
            ours = [entry for entry in entries if is_ours(entry.backend)]
            dead = [
                e for e in entries if type(e.guard_manager) is guards.DeletedGuardManagerWrapper
            ]
            if len(ours) + len(dead) < len(entries):
                for entry in ours:
                    _kill(entry)
            elif ours or was_tried(code):
                reset_code(code)
        for key, wrapper in list(eval_frame.cached_backends.items()):
            if is_ours(wrapper):
                del eval_frame.cached_backends[key]


def _kill(entry: Any) -> None:
    """Only a reset removes an entry, and that would take the frame's live graphs along."""
    _leave_discarded_entries_uncounted()
    tombstone = guards.DeletedGuardManagerWrapper("it was compiled for fxsplit's preview")
    tombstone.id_matched_objs = {_DISCARDED: weakref.ref(_kill)}
    if hasattr(guards, "_invalidate_cache_entry"):  # From torch 2.16 on.
        guards._invalidate_cache_entry(entry.guard_manager, tombstone)
    else:
        entry.guard_manager.extra_state.invalidate(entry, tombstone)


@functools.cache
def _leave_discarded_entries_uncounted() -> None:
    """They would use up `accumulated_recompile_limit`, which counts all of a frame's entries."""
    count = convert_frame.compute_cache_size

    def compute_cache_size(frame: Any, *args: Any, **kwargs: Any) -> Any:
        size = count(frame, *args, **kwargs)
        entries = _debug_get_cache_entry_list(frame.f_code)
        discarded = sum(_DISCARDED in entry.guard_manager.id_matched_objs for entry in entries)
        if hasattr(size, "total_cache_entries_all_regions"):
            size.total_cache_entries_all_regions -= discarded
        else:  # Up to torch 2.12.
            size.num_cache_entries -= discarded
        return size

    convert_frame.compute_cache_size = compute_cache_size


@atexit.register
def _keep_graphs_at_exit() -> None:
    """A later exit hook, `weakref`'s, would have Dynamo free every graph's guards. That crashes a
    thread that is checking them, and makes any call after it trace again."""
    for finalizer, info in weakref.finalize._registry.copy().items():  # type: ignore[attr-defined]
        owner = getattr(getattr(info.func, "func", None), "__self__", None)
        if isinstance(owner, guards.CheckFunctionManager):
            finalizer.atexit = False


def dropping_weak_references() -> contextlib.AbstractContextManager[None]:
    """`torch.utils.swap_tensors` refuses a weight that has one. By default Dynamo drops its own at
    the end of a trace only if the backend is a registered one."""
    return torch._dynamo.config.patch(invalidate_compile_context_weakrefs=True)
