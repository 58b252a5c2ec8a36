"""Has Dynamo's hook meet the frame of a call that is not to run."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import set_eval_frame

from fxsplit_backend._torch.frames import Answer, Frame, pass_over

_T = TypeVar("_T")


class _Asked(Exception):
    pass


def ask_about(
    decorator: Callable[[Any], Any],
    function: FunctionType,
    args: tuple[Any, ...],
    ask: Callable[[Frame, Callable[[], Answer]], _T],
) -> _T | None:
    """The result of `ask` for the frame of `function(*args)`, or None if Dynamo is switched off.

    It is also given a function that gets the answer of `decorator`, which is like `torch.compile`.
    """
    # Dynamo's cache goes by the code, and a hit would run.
    twin = FunctionType(function.__code__.replace(), function.__globals__)
    try:
        decorator(_call)(twin, args, ask)
    except _Asked as asked:  # Only here, so that the decorator does not see a call end.
        return asked.args[0]
    return None


def _call(function: FunctionType, args: tuple[Any, ...], ask: Callable[..., Any]) -> None:
    usual: Any = set_eval_frame(None)

    def on_frame(frame: Frame, *rest: Any) -> Any:
        if frame.f_code is not function.__code__:  # A finalizer's, for one.
            return usual(frame, *rest)
        raise _Asked(ask(frame, lambda: usual(frame, *rest)))

    try:
        if callable(usual):
            set_eval_frame(on_frame)  # type: ignore[arg-type]
            function(*args)
    finally:
        set_eval_frame(usual)


pass_over(_call)


def is_in_eager(answer: Answer | None) -> bool:
    """Whether it is for one call alone, which is to run as it is."""
    return answer is not None and answer.guarded_code is None and not answer.apply_to_code
