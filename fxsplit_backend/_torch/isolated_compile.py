"""A torch.compile that leaves Dynamo and autograd as it found them."""

import contextlib
import inspect
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import convert_frame, eval_frame, guards, pgo
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._subclasses.fake_tensor import fake_tensor_tls

from fxsplit_backend._torch.breaks import BreakLog

_lock = threading.RLock()
_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters

#: Dead entries count towards Dynamo's accumulated limit (256), and only a reset removes them.
_MOST_DEAD_ENTRIES = 64


@contextlib.contextmanager
def compiled_for_now(
    model: Callable[..., Any], backend: Callable[..., Any], dynamic: bool | None = None
) -> Iterator[Callable[..., Any]]:
    """`model` as its first compilation would make it. The backend's errors are raised unwrapped."""
    if isinstance(model, eval_frame.OptimizedModule):
        model = model._orig_mod
    settings: dict[str, Any] = {"backend": backend, "dynamic": dynamic}
    if _CAN_ISOLATE:
        settings["isolate_recompiles"] = True
    with _lock, _without_history(), _discarding_entries_of(backend):
        try:
            yield torch.compile(model, **settings)
        except BackendCompilerFailed as failure:
            raise failure.inner_exception from failure.inner_exception.__cause__


def run_compiled_once(
    model: Callable[..., Any],
    backend: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    dynamic: bool | None,
    meta: bool,
) -> None:
    with compiled_for_now(model, backend, dynamic) as compiled, _meta_constants(meta):
        compiled(*args, **kwargs)


@contextlib.contextmanager
def _meta_constants(allowed: bool) -> Iterator[None]:
    """`torch.tensor(..., device="meta")` slips past the fake mode, which then rejects it."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = allowed or before
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


@contextlib.contextmanager
def _without_history() -> Iterator[None]:
    """Dynamo makes a size symbolic once it has seen two values, and limits a frame's compiles."""
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
    compiles = convert_frame.FRAME_COMPILE_COUNTER.copy()
    try:
        yield
    finally:
        pgo._CODE_STATE = sizes_seen
        convert_frame.FRAME_COMPILE_COUNTER.clear()
        convert_frame.FRAME_COMPILE_COUNTER.update(compiles)


@contextlib.contextmanager
def _discarding_entries_of(backend: Callable[..., Any]) -> Iterator[None]:
    log = BreakLog()

    def is_ours(wrapper: Any) -> bool:
        return getattr(wrapper, "compiler_fn", None) is backend

    try:
        yield
    finally:
        tried = {(entry.co_filename, entry.co_firstlineno) for entry in log.compilations()}
        with convert_frame.compile_lock:
            for code in filter(None, [ref() for ref in convert_frame.input_codes.seen]):
                _discard(code, is_ours, (code.co_filename, code.co_firstlineno) in tried)
            for key, wrapper in list(eval_frame.cached_backends.items()):
                if is_ours(wrapper):
                    del eval_frame.cached_backends[key]


def _discard(code: CodeType, is_ours: Callable[[Any], bool], tried: bool) -> None:
    """Forget a frame that nobody else has compiled; in any other, kill only our entries."""
    entries = _debug_get_cache_entry_list(code)
    ours = [entry for entry in entries if is_ours(entry.backend)]
    dead = sum(isinstance(entry.guard_manager, DeletedGuardManagerWrapper) for entry in entries)
    if not ours and not tried:
        return
    if len(ours) + dead == len(entries) or len(ours) + dead > _MOST_DEAD_ENTRIES:
        reset_code(code)
        return
    for entry in ours:
        tombstone = DeletedGuardManagerWrapper("it was compiled for fxsplit's preview")
        # An entry counts towards recompile_limit only for frames that hold the objects it names.
        tombstone.id_matched_objs = {"<preview>": weakref.ref(_discard)}
        if hasattr(guards, "_invalidate_cache_entry"):  # From torch 2.16 on.
            guards._invalidate_cache_entry(entry.guard_manager, tombstone)
        else:
            entry.guard_manager.extra_state.invalidate(entry, tombstone)  # type: ignore[union-attr]


def version(tensor: torch.Tensor) -> int:
    """How often autograd has seen the tensor written."""
    return tensor._version


def set_version(tensor: torch.Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))
