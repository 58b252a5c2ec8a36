"""The changes that fxsplit makes to torch's own state. docs/process.md has the test for each."""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import convert_frame, eval_frame, guards, pgo
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import fake_tensor_tls
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _python_dispatch as dispatch

from fxsplit_backend._torch.symbolic import expression, is_dense
from fxsplit_backend.locks import ForkSafeLock

# Random generators


class RandomState:
    """The generators of some devices as they are now. A `with` block ends by restoring them.

    They belong to all threads, so this rewinds the others' draws too. Use it only where this
    thread has to draw numbers that must not count.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = tuple(devices)
        self._states = [
            torch.get_rng_state()
            if d.type == "cpu"
            else torch.get_device_module(d).get_rng_state(d)
            for d in self.devices
        ]

    @staticmethod
    def of_all_devices() -> "RandomState":
        """Without starting a GPU that the process has not used."""
        kind = torch.accelerator.current_accelerator()
        gpus: Any = kind and torch.get_device_module(kind)
        is_started = gpus and getattr(gpus, "is_initialized", gpus.is_available)()
        count = gpus.device_count() if is_started else 0
        return RandomState(
            [torch.device("cpu"), *(torch.device(f"{kind}:{i}") for i in range(count))]
        )

    def restore(self) -> None:
        for device, state in zip(self.devices, self._states, strict=True):
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_exception: object) -> None:
        self.restore()


# Tracing in the middle of a call

#: Sets this thread's dispatch modes aside. AOTAutograd runs a graph's first call under one that no
#: tracer can work beneath.
without_modes = dispatch._disable_current_modes


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Dynamo's lock, and `is_compiling()` for all threads, as while Dynamo itself traces.

    Tracing in one thread breaks tracing in another, and without the flag every compiled function
    that runs meanwhile takes it for a mistake.
    """
    if hasattr(torch.compiler, "_compile_session_context"):
        flag = torch.compiler._compile_session_context()
    else:  # Up to torch 2.12.
        flag = mock.patch.object(torch.compiler, "_is_compiling_flag", True)  # type: ignore[assignment]
    with compile_lock, flag:
        yield


def _unlock_in_child() -> None:
    """The thread that was tracing does not exist in a forked child."""
    if compile_lock.acquire(blocking=False):
        compile_lock.release()
    else:
        compile_lock._at_fork_reinit()  # type: ignore[attr-defined]
        torch.compiler._is_compiling_flag = False  # From torch 2.16 on, each thread has its own.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


@contextlib.contextmanager
def lowering() -> Iterator[None]:
    """Goes round `Target.lower`, which may be anyone's code. Other threads notice nothing, unless
    it traces, which then happens inside `tracing`, or draws random numbers, which is undone."""
    before, draws = RandomState.of_all_devices(), _NoticeDraws()
    with without_modes(), _TRACES.watched():
        dispatch._push_mode(draws)  # Entering it would set flags for all threads.
        try:
            yield
        finally:
            dispatch._pop_mode()
            if draws.has_drawn:
                before.restore()


class _NoticeDraws(dispatch.TorchDispatchMode):
    supports_higher_order_operators = True
    has_drawn = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_drawn |= torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        return op(*args, **(kwargs or {}))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class _Traces:
    """Wraps the ways into torch's tracers while any thread is watched."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._patch = contextlib.ExitStack()
        self._threads: list[int] = []

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with self._lock():
            if not self._threads:
                for owner, name in _tracers():
                    wrapped = self._wrapped(getattr(owner, name))
                    self._patch.enter_context(mock.patch.object(owner, name, wrapped))
            self._threads.append(threading.get_ident())
        try:
            yield
        finally:
            with self._lock():
                self._threads.remove(threading.get_ident())
                if not self._threads:
                    self._patch.close()

    def _wrapped(self, trace: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(trace)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with tracing() if threading.get_ident() in self._threads else contextlib.nullcontext():
                return trace(*args, **kwargs)

        return wrapper


def _tracers() -> tuple[tuple[Any, str], ...]:
    """All end in the first. The others change state of the whole process on their way there."""
    from torch.export import _trace  # Slow to import, and a loaded model lowers nothing.

    return (
        (torch.fx.Tracer, "trace"),
        (proxy_tensor._MakefxTracer, "trace"),
        (_trace, "_export"),
        (torch.export.ExportedProgram, "run_decompositions"),
    )


_TRACES = _Traces()


@contextlib.contextmanager
def sizes_from_one() -> Iterator[None]:
    """Dynamo's graphs for symbolic sizes hold from 2 up. Those of a trace inside hold for 1 too.

    Nor do they end at the batch size where torch would pick another kernel for a convolution. Up to
    two spatial axes, the CPU's kernels all give the same layout. Nor do they take a short cut that
    only a batch of 1 allows, to flatten a slice for a product or to match attention's mask.

    A slice's bound is guarded as needed, or else its size would count as read from the data.
    """

    def unguarded(choose: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            x = args[0] if args else kwargs["input"]
            env = getattr(getattr(x, "fake_mode", None), "shape_env", None)
            if env is None or x.dim() > 4 or x.fake_device.type != "cpu":
                return choose(*args, **kwargs)
            with env.suppress_guards():
                return choose(*args, **kwargs)

        return call

    def slice_index(size: Any, index: Any) -> Any:
        found = usual_index(size, index)
        if found is not None or has_free_unbacked_symbols((size, index)):
            return found
        if index >= 0:
            return torch.sym_min(index, size)
        return index + size if index >= -size else 0  # torch 2.11 finds no size from a `max`.

    usual_index = fake_impls._compute_slice_index
    signed = mock.patch.object(fake_impls, "_compute_slice_index", slice_index)
    names = "_select_conv_backend", "_conv_determine_backend_memory_format"
    choosers: dict[str, Any] = {name: unguarded(getattr(torch._C, name)) for name in names}
    from_one = shapes_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    sliced = _wrapping(torch.ops.aten.matmul.default, _with_dense_rows)
    masked = _wrapping(torch.ops.aten.scaled_dot_product_attention.default, _with_mask_for_each)
    with from_one, sliced, masked, signed, mock.patch.multiple(torch._C, **choosers):
        yield


@contextlib.contextmanager
def _wrapping(op: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Only tracing goes through the Python dispatcher, whose kernel for a composite this wraps."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    usual = op.py_kernels.get(key) or functools.partial(op._op_dk, key)
    kernels = {key: functools.partial(wrapper, usual)}
    with mock.patch.dict(op.py_kernels, kernels), mock.patch.dict(op._dispatch_cache, clear=True):
        yield


def _with_dense_rows(multiply: Callable[..., Any], a: torch.Tensor, b: torch.Tensor) -> Any:
    is_sliced = a.dim() > b.dim() == 2 and a.layout is torch.strided and not is_dense(a)
    return multiply(a.clone(memory_format=torch.contiguous_format) if is_sliced else a, b)


def _with_mask_for_each(
    attend: Callable[..., Any], q: Any, k: Any, v: Any, mask: Any = None, *rest: Any, **named: Any
) -> Any:
    if mask is None or not mask.dim() == q.dim() == 4:
        return attend(q, k, v, mask, *rest, **named)
    if expression(mask.shape[0]) == 1:
        mask = mask.expand(q.shape[0], -1, -1, -1)
    # torch 2.11 asks whether the mask's batch is 1 before it asks whether it is the queries'.
    with _denied(mask.shape[0] == 1):
        return attend(q, k, v, mask, *rest, **named)


def _denied(question: Any) -> contextlib.AbstractContextManager[Any]:
    """A symbolic question gets a no, and leaves no guard."""
    if not isinstance(question, torch.SymBool):
        return contextlib.nullcontext()
    env: Any = question.node.shape_env
    usual = env.evaluate_sym_node

    def answer(node: Any, *args: Any, **kwargs: Any) -> Any:
        return node.expr != question.node.expr and usual(node, *args, **kwargs)

    return mock.patch.object(env, "evaluate_sym_node", answer)


_DEFAULT_LIMIT = 8


def recompile_limit(default: int) -> int:
    """The user's, if they have set one."""
    limit: int = torch._dynamo.config.recompile_limit
    return default if limit == _DEFAULT_LIMIT else limit


def without_recompile_limits() -> contextlib.AbstractContextManager[None]:
    """They count the graphs of all models of a class, also of those that are gone."""
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    return torch._dynamo.config.patch(limits)


def trace_again_with_sizes_from_two() -> NoReturn:
    """From a backend, inside `sizes_from_one`."""
    shapes_config.backed_size_oblivious = False
    raise TensorifyScalarRestartAnalysis  # The one restart that Dynamo lets a backend ask for.


def has_sizes_from_one() -> bool:
    return bool(shapes_config.backed_size_oblivious)


# Dynamo's cache of graphs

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


# Marks on the storages of weights

_libraries: list[torch.library.Library] = []


@functools.cache
def wrap_lazy_clone(wrapper: Callable[[Callable[[], Any], torch.Tensor], Any]) -> None:
    """From now on `torch._lazy_clone(tensor)` is `wrapper(clone, tensor)`. It uses the same hook as
    a mark does, and would fail an assertion on finding one there."""

    def wrapped(kernel: Any, keys: Any, tensor: torch.Tensor) -> Any:
        return wrapper(lambda: kernel.call_boxed(keys, tensor), tensor)

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for device in ("CPU", "CUDA"):
        kernel = torch.library.get_kernel("aten::_lazy_clone", device)
        library.impl("_lazy_clone", functools.partial(wrapped, kernel), device, with_keyset=True)


def dropping_weak_references() -> contextlib.AbstractContextManager[None]:
    """`torch.utils.swap_tensors` refuses a weight that has one. By default Dynamo drops its own at
    the end of a trace only if the backend is a registered one."""
    return torch._dynamo.config.patch(invalidate_compile_context_weakrefs=True)


# The OpenMP threads behind CPU operators. These act on the calling thread alone, unlike
# `torch.set_num_threads`: a thread that first uses torch meanwhile keeps that count for good.

#: A library's symbols include those of the libraries that it links, except on Windows.
_LIBRARIES = [
    ctypes.PyDLL(str(path))
    for path in (torch._C.__file__, *Path(torch.__file__).with_name("lib").glob("libiomp5md.dll"))
]
_PAUSE_SOFT = 1
_PROCESS = os.getpid()


def _function(name: str) -> Callable[[int], Any]:
    """A build of torch without OpenMP or MKL has no such threads to restrain."""
    found = (getattr(library, name) for library in _LIBRARIES if hasattr(library, name))
    return next(found, lambda argument: 0)


_set_openmp_threads = _function("omp_set_num_threads")
_set_mkl_threads = _function("MKL_Set_Num_Threads_Local")
_pause = _function("omp_pause_resource_all")


def on_one_thread(function: Callable[..., Any], *args: Any) -> Any:
    count = torch.get_num_threads()  # A thread's first use of torch sets its count, so do that now.
    _set_openmp_threads(1)
    mkl_count = _set_mkl_threads(1)
    try:
        return function(*args)
    finally:
        _set_mkl_threads(mkl_count)
        _set_openmp_threads(count)


def dismiss_threads() -> None:
    """End the workers, which spin for milliseconds after an operator. The next one starts them."""
    if os.getpid() == _PROCESS:  # A forked child would wait for workers that it does not have.
        _pause(_PAUSE_SOFT)


# Faults of torch's own


def keep_device_guard_alive() -> None:
    """In a CUDA build of torch 2.11 that sees no GPU, the first thread that traces makes a stand-in
    device guard for the whole process, and frees it when it ends. The next trace then crashes. So
    have a thread that never ends make the guard, before the first trace."""
    # Unlike `is_available`, `device_count` leaves a GPU usable after a fork.
    if torch.__version__ >= "2.12" or not torch.version.cuda or torch.cuda.device_count():
        return
    made = threading.Event()

    def own() -> None:
        try:
            torch._C._ensureCUDADeviceGuardSet()
        finally:
            made.set()
        threading.Event().wait()

    threading.Thread(target=own, name="fxsplit-device-guard", daemon=True).start()
    made.wait()


@contextlib.contextmanager
def meta_constants(allowed: bool) -> Iterator[None]:
    """`torch.tensor(..., device="meta")` slips past the fake mode, which then rejects it."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = allowed or before
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def restoring_buffer_hooks() -> contextlib.AbstractContextManager[Any]:
    """Up to torch 2.12, a failed export leaves behind a hook that breaks Dynamo's later graphs."""
    return mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks)


@contextlib.contextmanager
def importing_torchs_tests() -> Iterator[None]:
    """That import seeds torch's generator, and forbids setting the flags of `torch.backends`."""
    flag, settings = "__allow_nonbracketed_mutation_flag", torch.backends.flags_frozen.__globals__
    allowed = settings[flag]
    with RandomState.of_all_devices():
        yield
    settings[flag] = allowed


# CUDA graphs


@contextlib.contextmanager
def fresh_cublas_workspaces() -> Iterator[None]:
    """Have a capture take cuBLAS's workspace from its own pool.

    A graph that used the cached workspace would write to freed memory as soon as anyone cleared
    that cache, as Inductor's own CUDA graphs do.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to(device: torch.device, pool: Any) -> None:
    """What `capture_end` leaves undone when it raises."""
    with contextlib.suppress(RuntimeError):  # It got that far.
        torch._C._cuda_endAllocateToPool(device.index, pool)
