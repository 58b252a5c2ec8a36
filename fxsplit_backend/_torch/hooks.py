"""Forward hooks that Dynamo does not see, so that adding or removing them recompiles nothing.

Dynamo neither traces nor guards a table of hooks whose `len` is 0, while a module's call asks
only whether the table is true.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.nn import Module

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
    """Has no length while it holds only our hook, and is copied and pickled without it."""

    @never_compiled
    def __len__(self) -> int:
        size = dict.__len__(self)
        return 0 if size == 1 and _KEY in self else size

    @never_compiled
    def __bool__(self) -> bool:
        return dict.__len__(self) > 0

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, ((k, v) for k, v in self.items() if k != _KEY)


def add_hooks(module: Module, before: Callable[..., None], after: Callable[..., None]) -> None:
    """`before(module, args, kwargs)`; then `after(module, args, result)`, even on an Exception."""
    for (table, flags), hook in ((_AFTER, after), (_BEFORE, before)):
        for name, value in ((flags, True), (table, hook)):
            if not getattr(module, name):  # Else the user's handles refer to this very table.
                vars(module)[name] = _Unseen()
            getattr(module, name)[_KEY] = value
    module._forward_hooks.move_to_end(_KEY, last=False)  # type: ignore[attr-defined]


def remove_hook_before(module: Module) -> None:
    _remove(module, _BEFORE)


def remove_hook_after(module: Module) -> None:
    _remove(module, _AFTER)


def _remove(module: Module, names: tuple[str, ...]) -> None:
    for name in names:
        table = getattr(module, name)
        table.pop(_KEY, None)
        if isinstance(table, _Unseen) and not table:
            vars(module)[name] = OrderedDict()


def named_layers(model: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    """`named_modules`, as if torch.compile had wrapped none of them."""
    for path, module in model.named_modules(prefix=prefix):
        if not isinstance(module, OptimizedModule):
            yield ".".join(part for part in path.split(".") if part != "_orig_mod"), module
