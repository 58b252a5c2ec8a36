"""Keeps fxsplit's own draws out of the program's sequence of random numbers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._decomp import decompositions
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _python_dispatch as dispatch

from fxsplit_backend._torch.thread_patch import ThreadPatch


class RandomState:
    """The generators of some devices as they are now. A `with` block ends by restoring them.

    They belong to all threads, so this rewinds the others' draws too. Use it only where this
    thread has to draw the program's own next numbers, and `private_generators` elsewhere.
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


def draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call of an operator draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    # Attention, RNNs and dropout carry the tag even where they are switched off.
    given = {a.name: a.default_value for a in op._schema.arguments} | _by_name(op, args, kwargs)
    is_training = given.get("train", given.get("training")) is not False
    return is_training and given.get("dropout_p", given.get("dropout")) != 0


def _by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {a.name: arg for a, arg in zip(op._schema.arguments, args, strict=False)} | kwargs


@contextlib.contextmanager
def private_generators() -> Iterator[None]:
    """Has this thread draw from, seed and restore copies of torch's generators.

    The process's own are neither advanced nor rewound, so other threads' sequences go on.
    """
    mode = _PrivateDraws()
    with _SEEDING.using(mode.on_seeding), _pushed(mode):
        yield


@contextlib.contextmanager
def _pushed(mode: dispatch.TorchDispatchMode) -> Iterator[None]:
    """Entering a mode would set flags for all threads."""
    dispatch._push_mode(mode)
    try:
        yield
    finally:
        dispatch._pop_mode()


#: The functions of `torch` and `torch.random`, with the method of a generator that each stands for.
_METHODS = {
    "get_rng_state": "get_state",
    "set_rng_state": "set_state",
    "manual_seed": "manual_seed",
    "seed": "seed",
    "initial_seed": "initial_seed",
}
_SEEDING = ThreadPatch(lambda: itertools.product((torch, torch.random), _METHODS))
_CPU = torch.device("cpu")


class _PrivateDraws(dispatch.TorchDispatchMode):
    """Passes a generator of its own to each operator that would draw from a global one."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._generators = {_CPU: torch.Generator().set_state(torch.get_rng_state())}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def on_seeding(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        method, values = _METHODS[function.__name__], [*args, *kwargs.values()]
        if method == "manual_seed":
            self._generators, values = {_CPU: self._generators[_CPU]}, list(map(int, values))
        return getattr(self._generators[_CPU], method)(*values)

    def _generator(self, device: torch.device) -> torch.Generator:
        """A GPU's starts from the seed of the CPU's."""
        device = _CPU if device.type == "cpu" else device
        if device not in self._generators:
            seed = self._generators[_CPU].initial_seed()
            self._generators[device] = torch.Generator(device).manual_seed(seed)
        return self._generators[device]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not draws(op, args, kwargs) or FakeTensor in types or _is_on("FAKE"):
            return op(*args, **kwargs)
        given = _by_name(op, args, kwargs)
        device = given.get("device") or next((x.device for x in args if torch.is_tensor(x)), _CPU)
        if device.type == "meta" or _is_the_callers(given.get("generator")):
            return op(*args, **kwargs)
        if not _is_on("PROXY"):  # A trace would keep our generator.
            if (overload := _with_generator(op)) is not None:
                return overload(**given | {"generator": self._generator(device)})
            with _pushed(self):
                if (result := _decomposed(op, args, kwargs)) is not NotImplemented:
                    return result
        with _SEEDING.using(None), RandomState([device]):
            return op(*args, **kwargs)


def _is_on(mode: str) -> bool:
    return torch._C._get_dispatch_mode(getattr(torch._C._TorchDispatchModeKey, mode)) is not None


def _is_the_callers(generator: Any) -> bool:
    shared: tuple[Any, ...] = (torch.default_generator, *torch.cuda.default_generators)
    return generator is not None and all(generator._cdata != each._cdata for each in shared)


@functools.cache
def _with_generator(op: Any) -> Any:
    """The overload that takes the same arguments and a generator, if there is one."""

    def signature(overload: Any) -> dict[str, str]:
        return {a.name: str(a.type) for a in overload._schema.arguments}

    wanted = signature(op) | {"generator": "Optional[Generator]"}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((each for each in (op, *overloads) if signature(each) == wanted), None)


def _decomposed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator as simpler ones, which may take a generator, or gives `NotImplemented`."""
    if op is torch.ops.aten.native_dropout.default:
        return decompositions.native_dropout(*args, **kwargs)
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return op._op_dk(key, *args, **kwargs)
    return NotImplemented
