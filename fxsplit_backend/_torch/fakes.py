"""Tells when two calls on fake tensors are alike, so that the second need not be run."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from types import EllipsisType, NoneType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import utils as dynamo
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from fxsplit_backend._torch.symbolic import expression

_CONSTANTS = {bool, int, str, NoneType, EllipsisType}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class Incomparable(Exception):
    """There is more to a value, or to this thread's modes, than a description would hold."""


def describe(value: Any, tensors: list[Any]) -> Any:
    """Equal only for values that tracing treats alike. Each tensor is appended to `tensors`."""
    kind = type(value)
    if kind in _CONSTANTS:
        return kind, value
    if kind is FakeTensor or kind is FunctionalTensor:
        tensors.append(value)
        return _describe_tensor(value)
    if kind is torch.SymInt and value.node.has_hint():
        return kind, expression(value)
    if kind is float:
        return value.hex()
    if kind is slice:
        return kind, describe((value.start, value.stop, value.step), tensors)
    if isinstance(value, tuple | list):
        return kind, *[describe(item, tensors) for item in value]
    if isinstance(value, dict):
        return tuple(value), describe(tuple(value.values()), tensors)
    raise Incomparable


def _describe_tensor(tensor: Any) -> Hashable:
    fake = contents_of(tensor)
    if type(fake) is not FakeTensor or fake.layout is not torch.strided or fake.is_nested:
        raise Incomparable
    has_a_value = fake.constant is not None or (not fake.dim() and fake.item_memo is not None)
    is_odd = fake.is_conj() or fake.is_neg() or fake.is_quantized
    if has_a_value or is_odd or (tensor.requires_grad and torch.is_grad_enabled()):
        raise Incomparable
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    if not all(type(n) is int or n.node.has_hint() for n in numbers):  # It depends on data.
        raise Incomparable
    return fake.dtype, fake.fake_device, tensor.requires_grad, *map(expression, numbers)


def contents_of(tensor: Any) -> Any:
    """Under functionalization, the fake tensor that stands for its data until the next write."""
    return tensor.from_functional() if type(tensor) is FunctionalTensor else tensor


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for live tensors that are views of each other."""
    return tensor.untyped_storage()._cdata


def modes() -> Hashable:
    """What a traced program can switch that changes an operator's result or its decomposition."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise Incomparable
    casts = torch._C._is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in torch._C._autocast_supported_devices()
    )
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        (torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled()),
        (torch._C._get_math_sdp_enabled(), torch._C._get_cudnn_sdp_enabled()),
        casts,
    )


def laid_out_like(tensor: Any) -> FakeTensor:
    """With memory of its own."""
    mode, offset = tensor.fake_mode, tensor.storage_offset()
    guards = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with in_kernel_invocation_manager(mode), guards:
        if expression(offset) == 0:
            new = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
        else:
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            new = torch.empty(count, dtype=tensor.dtype, device="meta")
            new = new.as_strided(tensor.shape, tensor.stride(), offset)
    return FakeTensor(mode, new, tensor.fake_device)


class _Viewing(TorchDispatchMode):
    """Makes a view below autograd, which records the view, and above the fake mode."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        base = args[0]
        if not op.is_view:
            return op(*args, **kwargs or {})
        with in_kernel_invocation_manager(base.fake_mode):
            view = op(*args)
        return FakeTensor(base.fake_mode, view, base.fake_device)


@contextlib.contextmanager
def results_remembered() -> Iterator[None]:
    """Dynamo runs each node on fake tensors. Inside, a node like an earlier one is not run.

    torch remembers single operators, but works a composite's steps and their sizes out anew.
    """
    run, known = dynamo.run_node, dict[Hashable, Callable[[list[Any]], Any]]()

    def run_node(tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
        tensors: list[Any] = []
        try:
            arguments = describe((args, kwargs), tensors)
            memories = list(map(memory_of, tensors))
            sharing = *map(memories.index, memories), *first_places(tensors)
            key = tracer.fake_mode, node.target, arguments, sharing, modes()
            if module is not None or not tensors or any(t.is_inference() for t in tensors):
                raise Incomparable
            again = known.get(key)
        except (Incomparable, TypeError):  # A callable object may have no hash.
            return run(tracer, node, args, kwargs, module)
        if again is not None:
            return again(tensors)
        versions = [tensor._version for tensor in tensors]
        result = run(tracer, node, args, kwargs, module)
        if type(result) is FakeTensor and versions == [tensor._version for tensor in tensors]:
            with contextlib.suppress(Incomparable):
                if describe((args, kwargs), []) == arguments:
                    known[key] = _recipe(result, tensors, memories)
        return result

    with mock.patch.object(dynamo, "run_node", run_node):
        yield


def first_places(things: list[Any]) -> Iterator[int]:
    """Where each object first stands in the list."""
    numbers = list(map(id, things))
    return map(numbers.index, numbers)


def _recipe(result: Any, tensors: list[Any], memories: list[int]) -> Callable[[list[Any]], Any]:
    """A function that makes a result like this one from other tensors like these."""
    _describe_tensor(result)
    for place, tensor in enumerate(tensors):
        if result is tensor:
            return lambda others: others[place]
    if memory_of(result) not in memories:
        if result.requires_grad:
            raise Incomparable
        model = laid_out_like(result)  # The result itself may yet be reshaped in place.
        return lambda _others: laid_out_like(model)
    place = memories.index(memory_of(result))
    base, layout = tensors[place], (result.shape, result.stride(), result.storage_offset())
    is_like_base = (result.dtype, result.requires_grad) == (base.dtype, base.requires_grad)
    if not (result._is_view() and is_like_base):
        raise Incomparable

    def view(others: list[Any]) -> Any:
        with result.fake_mode.shape_env.suppress_guards(), _Viewing():
            return others[place].as_strided(*layout)

    return view
