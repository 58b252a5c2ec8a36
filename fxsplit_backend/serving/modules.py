"""Finds the modules in an object, and leads their calls into an `Accelerator`.

Whichever module is called first in a thread is compiled, with all that it calls. So a method that
goes past the model's `forward`, to its encoder or its decoder, gets that one compiled.
"""

import copy
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn import Module

from fxsplit_backend import _torch
from fxsplit_backend._torch import frames, hooks
from fxsplit_backend.errors import warn
from fxsplit_backend.frontend.bytecode import key_of
from fxsplit_backend.frontend.guards import Watches
from fxsplit_backend.runtime.events import WITH_GRADIENTS, ran_in_eager
from fxsplit_backend.serving.accelerator import Accelerator
from fxsplit_backend.serving.copies import Follower
from fxsplit_backend.serving.generation import (
    Rows,
    expected_rows,
    is_a_decoder,
    open_cache,
    usual_form,
)
from fxsplit_backend.serving.history import FORWARD
from fxsplit_backend.serving.on_copies import OnCopies
from fxsplit_backend.serving.own_compile import PlainCall, compiles_itself, set_plain_call
from fxsplit_backend.serving.race import CallRace

_LAYERS = torch.nn.Linear, torch.nn.modules.conv._ConvNd, torch.nn.RNNBase
#: How many attributes and containers may lie between an object and its models.
_DEPTH = 3


def models_in(thing: Any) -> list[Module]:
    """Its outermost modules that can be called. Raises TypeError if it has none."""
    found = list(dict.fromkeys(_modules_in(thing, _DEPTH, set())))
    inner = {id(m) for model in found for m in model.modules() if m is not model}
    if models := [model for model in found if id(model) not in inner]:
        return models
    owner = getattr(thing, "__self__", None)
    hint = f" Pass the {type(owner).__name__} itself, not its method." * isinstance(
        thing, MethodType
    )
    if isinstance(thing, FunctionType):
        hint = ' For a function, use torch.compile(function, backend="fxsplit").'
    if isinstance(thing, torch.jit.ScriptModule):
        hint = " Dynamo cannot trace TorchScript, so pass the module that it was made from."
    what = f"the class {thing.__name__}" if isinstance(thing, type) else f"a {type(thing).__name__}"
    raise TypeError(f"fxsplit finds no torch.nn.Module to compile in {what}.{hint}")


def _modules_in(thing: Any, depth: int, seen: set[int]) -> Iterator[Module]:
    if id(thing) in seen or isinstance(thing, type | ModuleType | torch.jit.ScriptModule):
        return
    seen.add(id(thing))
    if isinstance(thing, Module):
        if _has_forward(thing) and not isinstance(thing, hooks.OptimizedModule):
            yield thing
        else:
            for child in thing.children():
                yield from _modules_in(child, depth, seen)
    elif depth:
        parts: Any = thing.values() if isinstance(thing, Mapping) else thing
        if not isinstance(thing, Mapping | list | tuple):
            parts = getattr(thing, "__dict__", {}).values()
        for part in list(parts):
            yield from _modules_in(part, depth - 1, seen)


def _has_forward(module: Module) -> bool:
    return type(module).forward is not Module.forward or "forward" in vars(module)


def accelerator_of(model: Module) -> Accelerator | None:
    forward = vars(model).get("forward")
    return forward.accelerator if isinstance(forward, _Forward) else None


def attach(model: Module, accelerator: Accelerator) -> None:
    """In the place of any earlier one."""
    own = vars(model).get("forward")
    own = own.own if isinstance(own, _Forward) else own
    is_the_classes = getattr(own, "__func__", None) is type(model).forward and own.__self__ is model  # type: ignore[union-attr]
    own = None if is_the_classes else own
    vars(model)["forward"] = _Forward(model, accelerator, own)
    _follow(model)
    if own is not None:  # Not reached through `forward`, which someone may wrap in turn.
        vars(model)["_forward_before_fxsplit"] = own
    _attach_parts(dict(model.named_modules()), accelerator)


def _follow(module: Module) -> None:
    Follower(_own_the_methods, _is_pickled).follow(module)
    set_plain_call(module, True)


def _own_the_methods(twin: Module) -> None:
    """A shallow copy starts with those of its original. A part's copy is a plain module."""
    forward = vars(twin).get("forward")
    if isinstance(forward, _Forward) and forward.module is not twin:
        vars(twin)["forward"] = _Forward(twin, forward.accelerator, forward.own)
    set_plain_call(twin, forward is not None)


def _is_pickled(attribute: Any) -> bool:
    is_added = isinstance(attribute, _Forward) and attribute.own is None
    return not (is_added or isinstance(attribute, PlainCall))


def _attach_parts(modules: Mapping[str, Module], accelerator: Accelerator) -> None:
    for path, module in modules.items():
        if isinstance(hooks.replaced_call(module), _Layer):  # That of an earlier accelerator.
            hooks.replace_call(module, None)
        has_layers = any(next(child.parameters(), None) is not None for child in module.children())
        if path and has_layers and _has_forward(module):
            hooks.replace_call(module, _Entrance(module, accelerator, path, _call))
            if compiles_itself(module):
                _follow(module)


# Dynamo starts in a copy of one of these, so that no two modules share a limit on recompiles.


def _call(self: Any, args: Any, kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def _forward(self: Any, args: Any, kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def _own_forward(self: Any, args: Any, kwargs: Any) -> Any:
    return self._forward_before_fxsplit(*args, **kwargs)


class _Thread(threading.local):
    is_inside = False


_thread = _Thread()


class _Entrance:
    own: Any = None

    def __init__(
        self, module: Module, accelerator: Accelerator, path: str, enter: Callable[..., Any]
    ) -> None:
        self.module, self.accelerator, self._path, self._enter = module, accelerator, path, enter
        self._compiled: Callable[..., Any] | None = None
        self._function: FunctionType | None = None
        self._watches, self._rows = Watches(), list[Rows]()
        self._has_run = self._has_warned = self._is_a_decoder = False
        self._name = path or FORWARD
        self._race = CallRace(lambda: accelerator.misses)
        self._in_eager = functools.partial(enter, module)
        #: A part's hooks are inside its graph, and the model's own come after it.
        self._skips_padding = accelerator.options.skip_padding and not path
        #: Called from code that it has given up on, Dynamo compiles any `forward` but torch's own.
        self._is_torchs = str(type(module).forward.__module__).startswith("torch.nn.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _thread.is_inside or frames.is_traced():
            if self.own is not None:
                return self.own(*args, **kwargs)
            if not torch.compiler.is_dynamo_compiling() and _thread.is_inside and self._is_torchs:
                return self._frame()(self.module, args, kwargs)
            return self._enter(self.module, args, kwargs)
        if self._skips_padding and hooks.has_forward_hooks(self.module):
            return self._under_hooks(*args, **kwargs)
        _thread.is_inside = True
        try:
            if torch.is_grad_enabled() and self._learns(args, kwargs):
                ran_in_eager(self.accelerator.name, WITH_GRADIENTS)
                return self._enter(self.module, args, kwargs)
            race = self._race
            race.until_look -= 1
            if race.is_active or race.until_look < 0:
                return race.serve(self._through_graphs, self._in_eager, args, kwargs)
            return self._through_graphs(args, kwargs)
        finally:
            _thread.is_inside = False

    def _through_graphs(self, args: Any, kwargs: Any) -> Any:
        compiled, close_cache = self._compiled or self._compile(), None
        if self._is_a_decoder:
            if (usual := usual_form(kwargs)) is None:
                return self._enter(self.module, args, kwargs)
            kwargs, close_cache = usual, open_cache(self.module, self._rows, usual)
        try:
            if frames.is_switched_off():
                return compiled(self.module, args, kwargs)
            arguments = {"self": self.module, "args": args, "kwargs": kwargs}
            for trace in self.accelerator.traces.get(self._key, ()):
                shortcut = trace.shortcut
                if shortcut is not None and shortcut[0].fits(arguments, self._watches):
                    return shortcut[1](self.module, args, kwargs)
            if self._has_run:
                return self._without_shortcut(compiled, args, kwargs)
            with self.accelerator.first_call():
                result = self._without_shortcut(compiled, args, kwargs)
            self._has_run = True
            return result
        finally:
            if close_cache is not None:
                close_cache()

    @functools.cached_property
    def _under_hooks(self) -> "_Entrance":
        """It has traces of its own, which skip no padding, since a hook may read that."""
        other = _Entrance(self.module, self.accelerator, self._path, self._enter)
        other.own, other._name, other._skips_padding = self.own, "forward under hooks", False
        return other

    def _without_shortcut(self, compiled: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def as_it_is() -> Any:
            with self.accelerator.history.call(self._path, self.module, args, kwargs):
                return compiled(self.module, args, kwargs)

        return self._on_copies.serve(args, kwargs, as_it_is)

    def _frame(self) -> FunctionType:
        """A function of this module's own, in which Dynamo may start a graph."""
        if self._function is None:
            names = {"co_name": self.accelerator.name, "co_qualname": self._name}
            code = self._enter.__code__.replace(**names)  # type: ignore[arg-type]
            self._function = FunctionType(code, globals())
        return self._function

    def _compile(self) -> Callable[..., Any]:
        self._key, self._is_a_decoder = key_of(self._frame().__code__), is_a_decoder(self.module)
        if self._is_a_decoder and self.accelerator.settings.dynamic is not False:
            self._rows = expected_rows(self.module)
        if self._is_a_decoder:  # Its cache is of another kind in eager.
            self._race.until_look = math.inf
        self.accelerator.on_break[self._key] = self._attach_layers
        self._on_copies = OnCopies(
            self.accelerator, self.module, self._path, self._frame(), self._watches
        )
        self._compiled = self.accelerator.compile(self._frame())
        return self._compiled

    def _attach_layers(self) -> None:
        """Code that Dynamo has given up on may call them. Each then has a graph of its own."""
        for path, part in self.module.named_modules(prefix=self._path):
            if (
                isinstance(part, _LAYERS)
                and part is not self.module
                and not hooks.replaced_call(part)
            ):
                self.accelerator.layers.add(path)
                hooks.replace_call(part, _Layer(part, self.accelerator, path, _call))

    def _learns(self, *arguments: Any) -> bool:
        learns = any(parameter.requires_grad for parameter in self.module.parameters())
        if learns and not self.module.training and not self._has_warned:
            self._has_warned = True
            warn(
                f"{type(self.module).__name__} is in eval() but was called with gradients on, so "
                "it runs in eager. To serve it, call it under torch.no_grad() or "
                "torch.inference_mode()."
            )
        leaves = _torch.tree_leaves(arguments)
        return learns or any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in leaves)


class _Layer(_Entrance):
    """It is compiled only inside a call of its model. By itself it would gain less than that."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _thread.is_inside:
            return _call(self.module, args, kwargs)
        return self._frame()(self.module, args, kwargs)


_ENTERING = _Entrance.__call__, _Entrance._frame, _Layer.__call__
for _function in (_call, _forward, _own_forward, *_ENTERING):
    frames.pass_over(_function)


class _Forward(_Entrance):
    """Stands for a model's `forward`, whose signature libraries read. `own` is the one that the
    instance had, if it had one apart from its class."""

    def __init__(self, model: Module, accelerator: Accelerator, own: Any) -> None:
        super().__init__(model, accelerator, "", _forward if own is None else _own_forward)
        self.own = own
        wrapped = own or MethodType(type(model).forward, model)
        functools.update_wrapper(self, wrapped, (*functools.WRAPPER_ASSIGNMENTS, "__code__"), ())

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        """The model's copy is still being made, but those of its submodules are finished."""
        model = copy.deepcopy(self.module, memo)
        accelerator = self.accelerator.for_a_copy()
        parts = {path: memo.get(id(part)) for path, part in self.module.named_modules() if path}
        _attach_parts({path: part for path, part in parts.items() if part is not None}, accelerator)
        return _Forward(model, accelerator, copy.deepcopy(self.own, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model is a plain one, which loads without fxsplit."""
        if self.own is None:
            return getattr, (self.module, "forward")
        return functools.partial, (self.own,)
