"""Compiles a saved model's calls again, on made-up inputs, when its traces no longer hold."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.nn import Module

from fxsplit_backend._torch.threads import dismiss_threads
from fxsplit_backend.errors import warn
from fxsplit_backend.runtime.rehearsal import rehearsal
from fxsplit_backend.serving.calls import versions_of
from fxsplit_backend.serving.history import FORWARD, LATER, History, Missed, Record
from fxsplit_backend.serving.made_up import MadeUpCall
from fxsplit_backend.weights.saved_state import SavedState

_VALUES = "what follows a graph break may depend on values"
#: Of the parameters, which a call seldom writes, at most so many bytes are copied to be put back.
_MOST_COPIED = 256 << 20


def compile_again(
    model: Module, history: History, saved: Sequence[Record], renamed: Mapping[str, str]
) -> list[str]:
    """The model has its new accelerator, with this `history`, and is left as it was.

    Whatever a made-up call may have left untraced becomes owed. Returns the reasons for that.
    """
    reasons: list[str] = []
    if not saved:
        return reasons
    with _put_back(model), rehearsal():
        for record in saved:
            start, before = record.path or FORWARD, len(history.records)
            doubt = _replay(model, history, record, renamed)
            made, history.records[before:] = history.records[before:], []
            if not doubt and start in record.frames and not any(start in r.frames for r in made):
                doubt = "one call was traced in a state of the model that the file does not hold"
            if made:
                history.records.append(Record(record.path, record.description, made[0].frames))
            owed = {name: count for name, count in record.frames.items() if doubt or name == LATER}
            history.owed.update(owed)
            reasons += [doubt or _VALUES] * bool(owed)
    return list(dict.fromkeys(reasons))


@contextlib.contextmanager
def _put_back(model: Module) -> Iterator[None]:
    named = sorted(model.named_parameters(), key=lambda pair: pair[1].nbytes)
    totals = itertools.accumulate(weight.nbytes for _, weight in named)
    large = dict(pair for pair, total in zip(named, totals, strict=True) if total > _MOST_COPIED)
    versions = {name: w._version for name, w in large.items() if not w.is_inference()}
    with SavedState(model, without=large.values()):
        yield
    dismiss_threads()  # A worker that is forked next would wait for them.
    if written := [name for name in versions if large[name]._version != versions[name]]:
        warn(
            f"A made-up call has written to {written[0]} of {type(model).__name__}, which is too "
            "large to be put back. Load its weights again."
        )


def _replay(
    model: Module, history: History, record: Record, renamed: Mapping[str, str]
) -> str | None:
    """Returns why the real call may not fit the traces of the made-up one."""
    if (description := record.description) is None:
        return "one call could not be described"
    module = model.get_submodule(record.path)

    def call(**settings: Any) -> MadeUpCall:
        made_up = MadeUpCall(description, module, renamed, **settings)
        with made_up.modes():
            # The model's own hooks ran before the call was described.
            (module if record.path else module.forward)(*made_up.args, **made_up.kwargs)
        return made_up

    for ones in (False, True):
        try:
            made_up = call(ones=ones)
            break
        except Exception as error:  # The model may do anything with values that are not real.
            message = str(error).strip().partition("\n")[0].rstrip(".")
            failure = f"a made-up call raised {type(error).__name__} ({message})"
    else:
        return failure
    then = description["libraries"]
    if changed := [name for name in then if versions_of([name]).get(name) != then[name]]:
        return f"another version of {changed[0]} may make other calls"
    history.is_probing = True
    try:
        if made_up.stand_ins:  # If other stand-ins fit too, so will the real values.
            call(ones=ones, variant=1)
    except Exception as error:
        if not isinstance(error, Missed) or error.args != (LATER,):
            return "one call depends on a string, a list or an object that the file does not hold"
    finally:
        history.is_probing = False
    return None
