"""Forward hooks that Dynamo does not see, so that adding or removing them recompiles nothing.

Dynamo neither traces nor guards a table of hooks that is empty as a dict, while a module's call
asks only for the table's truth, its `items` and what is `in` it.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks

__all__ = ["OptimizedModule", "add_hooks", "named_layers", "never_compiled", "replace_call"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: torch numbers its own hooks from 0.
_KEY = -1
_BEFORE = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
_AFTER = ("_forward_hooks", "_forward_hooks_always_called")


def never_compiled(function: _Function) -> _Function:
    """Dynamo starts no graph in `function` or below it, but may still inline it with no break."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, strategy)
    return function


class _Unseen(OrderedDict[int, Any]):
    """Keeps our entry aside until the user adds one, and is copied and pickled without it."""

    def __init__(self, ours: Any) -> None:
        super().__init__()
        self.aside = {_KEY: ours}

    @never_compiled
    def __bool__(self) -> bool:
        return bool(self.aside) or len(self) > 0

    @never_compiled
    def __contains__(self, key: object) -> bool:
        return key in self.aside or super().__contains__(key)

    @never_compiled
    def items(self) -> Any:
        return self.aside.items() or super().items()

    def __setitem__(self, key: int, value: Any) -> None:
        if self.aside:
            super().__setitem__(*self.aside.popitem())
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, ((k, v) for k, v in self.items() if k != _KEY)


def add_hooks(module: Module, before: Callable[..., None], after: Callable[..., None]) -> None:
    """`before(module, args, kwargs)`; then `after(module, args, result)`, even on an Exception."""
    for (table, flags), hook in ((_AFTER, after), (_BEFORE, before)):
        for name, value in ((flags, True), (table, hook)):
            if len(getattr(module, name)):  # The user's handles refer to this very table.
                getattr(module, name)[_KEY] = value
            else:
                vars(module)[name] = _Unseen(value)
    if len(module._forward_hooks):
        module._forward_hooks.move_to_end(_KEY, last=False)  # type: ignore[attr-defined]


def remove_hook_before(module: Module) -> None:
    _remove(module, _BEFORE)


def remove_hook_after(module: Module) -> None:
    _remove(module, _AFTER)


def _remove(module: Module, names: tuple[str, ...]) -> None:
    for name in names:
        table = getattr(module, name)
        if len(table) and _KEY in table:
            del table[_KEY]
        if isinstance(table, _Unseen) and not len(table):
            vars(module)[name] = OrderedDict()


def replace_call(module: Module, call: Callable[..., Any] | None) -> None:
    """As `Module.compile` does. Dynamo looks past it, and a copy of the module is without it."""
    vars(module)["_compiled_call_impl"] = call


def replaced_call(module: Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


def named_layers(model: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    """`named_modules`, as if torch.compile had wrapped none of them."""
    for path, module in model.named_modules(prefix=prefix):
        if not isinstance(module, OptimizedModule):
            yield ".".join(part for part in path.split(".") if part != "_orig_mod"), module


def has_forward_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or _global_forward_hooks)
