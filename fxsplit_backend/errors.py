"""What fxsplit raises, and how it warns."""

import contextlib
import difflib
import re
import threading
import warnings
from collections.abc import Iterable, Iterator

import torch


class FxsplitError(RuntimeError):
    """A piece cannot run on its target, and the options forbid using the host instead."""


class FxsplitWarning(UserWarning):
    """The results are right, but something runs elsewhere or slower than was asked."""


class Declined(Exception):
    """Raised by a lowered piece that cannot give PyTorch's answer for this call's values.

    The host serves that one call, and the engine stays on. The message is a fixed reason, without
    the values: reports count calls by it.
    """


class Unsuited(Declined):
    """The call's values do not suit a method that the engine chose. A `plain` one can serve it."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only a GPU's allocator has an exception of its own."""
    said = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return bool(said) or isinstance(error, MemoryError | torch.OutOfMemoryError)


_OUT_OF_MEMORY = re.compile("out of memory|DefaultCPUAllocator: |std::bad_alloc")


class _Thread(threading.local):
    warned: list[str] | None = None


_thread = _Thread()


def warn(message: str) -> None:
    if _thread.warned is not None:
        _thread.warned.append(message)
    warnings.warn(message, FxsplitWarning, stacklevel=2)


@contextlib.contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Gives this thread's warnings, so that work which is reused can give them again."""
    outer, own = _thread.warned, list[str]()
    _thread.warned = own
    try:
        yield own
    finally:
        _thread.warned = outer
        if outer is not None:
            outer += own


def about(model: str | None, message: str) -> str:
    """The message with its model's name, since every model has pieces of the same names."""
    if model is None:
        return message
    is_about_a_piece = message.startswith("_run_on_")
    return f"{model}'s {message}" if is_about_a_piece else f"{message} This is about {model}."


class WarnOnce:
    """Warns once of each kind of problem. Messages of a kind differ only after a colon.

    With a `model`, each warning names it.
    """

    def __init__(self, model: str | None = None) -> None:
        self._model, self._kinds = model, set[str]()

    def __call__(self, message: str) -> None:
        if (kind := message.partition(": ")[0]) not in self._kinds:
            self._kinds.add(kind)
            warn(about(self._model, message))


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about a misspelt word, or nothing."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
