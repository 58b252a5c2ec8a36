"""Tells the user of the weights that cost time: in the report, and in one warning."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxsplit_backend.errors import warn
from fxsplit_backend.weights.snapshot import NO_MARKS, TOUCHED

#: Weights that add up to less are not worth a warning.
_NOTABLE_BYTES = 1e6
_COMPARED, _INPUTS = "weights compared on each call", "weights taken as inputs"
#: A copy of the weight would not help against these.
_IN_NOTES_ALONE = (TOUCHED, NO_MARKS)


class WeightNotes:
    """Keeps a piece's `notes` up to date with its latest call. `owner` is its name in messages."""

    def __init__(
        self, owner: str, notes: dict[str, Any], warn: Callable[[str], None] = warn
    ) -> None:
        self.owner, self._notes, self.warn = owner, notes, warn
        self._told: tuple[Mapping[int, str], Mapping[int, str]] = {}, {}
        self._has_warned = False

    def tell(
        self, compared: Mapping[int, str], inputs: Mapping[int, str], args: Sequence[Any]
    ) -> None:
        """Each mapping has a reason for each weight, by its position."""
        if (compared, inputs) == self._told:
            return
        self._told = compared, inputs
        for key, reasons in ((_COMPARED, compared), (_INPUTS, inputs)):
            if reasons:
                self._notes[key] = _describe(reasons, args)
            else:
                self._notes.pop(key, None)
        exposed = {i: reason for i, reason in compared.items() if reason not in _IN_NOTES_ALONE}
        if _size(exposed, args) >= _NOTABLE_BYTES and not self._has_warned:
            self._has_warned = True
            self.warn(
                f"{self.owner} reads some weights once more on each call, to see whether they "
                f"changed: {_describe(exposed, args)}. To save that time, give the model its own "
                "copy (p.data = p.data.clone())."
            )


def _size(reasons: Mapping[int, str], args: Sequence[Any]) -> int:
    return sum(args[i].numel() * args[i].element_size() for i in reasons)


def _describe(reasons: Mapping[int, str], args: Sequence[Any]) -> str:
    largest = max(reasons, key=lambda i: args[i].numel())
    which = "because" if len(set(reasons.values())) == 1 else "the largest because"
    return f"{len(reasons)} of {_size(reasons, args) / 1e6:.1f} MB, {which} {reasons[largest]}"
