"""The part of an acc piece that an engine computes, and one call of it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch import pins
from fxsplit_backend._torch.memory import borrow, version
from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.graph.values import acts_on_the_world, is_weight
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece
from fxsplit_backend.target import INTEGER_BITS
from fxsplit_backend.targets.build import Example
from fxsplit_backend.verify.schedule import CheckSchedule
from fxsplit_backend.verify.side_by_side import generators_of
from fxsplit_backend.weights.binding import WeightBinding
from fxsplit_backend.weights.notes import WeightNotes
from fxsplit_backend.weights.tables import tables_of
from fxsplit_backend.weights.watch import WeightWatch, is_plain


class Call(NamedTuple):
    """A core's arguments, the frozen weights among them, and their changing sizes."""

    inputs: Sequence[Any]
    binding: WeightBinding
    sizes: tuple[int, ...]


class Core:
    """Holds the facts that serving, checking and building share. `notes` go to the report."""

    def __init__(
        self, piece: Piece, module: GraphModule, options: Options, warn: Callable[[str], None]
    ) -> None:
        assert piece.target is not None
        self.piece, self.target, self.module = piece, piece.target, module
        self.abilities, self.options, self.warn = piece.target.abilities, options, warn
        self.notes: dict[str, Any] = {}
        #: Counts the checks and builds inside calls, for those who time calls.
        self.interrupted = 0
        self.sizes = ChangingSizes(module.graph)
        self.is_repeatable = not any(map(acts_on_the_world, module.graph.nodes))
        self.verifies = options.verify and self.is_repeatable
        self.generators = generators_of(module)
        placeholders = module.graph.find_nodes(op="placeholder")
        self._weights = {i for i, node in enumerate(placeholders) if is_weight(node)}
        in_place = self.abilities.reads_inputs_in_place and options.precision not in INTEGER_BITS
        self.weight_notes = WeightNotes(str(self), self.notes, warn)
        self.watch = WeightWatch(
            self._weights if options.freeze_weights and self.target.freezes_weights else (),
            tables_of(module) if in_place else (),
            self.weight_notes,
        )

    def __str__(self) -> str:
        return f"{self.piece.name} on {self.target.name}"

    def example(self, call: Call) -> Example:
        return Example(self.module, call.binding.with_own_weights(call.inputs), call.binding.frozen)

    def new_checks(self, earlier: CheckSchedule | None = None) -> CheckSchedule | None:
        """Makes the schedule for an engine, with the verdicts of an `earlier` process if any."""
        if not self.verifies:
            return None
        if earlier is not None:
            return earlier.carried_over()
        return CheckSchedule(self.module, routine=not self.generators)

    def watch_writes(self, call: Call, *, passively: bool = False) -> Callable[[], bool]:
        """Returns a test of whether a frozen weight may have been written since now.

        Only a passive one may be asked outside the call, since the other renews trust in marks.
        """
        test = call.binding.has_lost_a_stamp if passively else call.binding.was_touched
        return functools.partial(test, call.inputs, call.binding.stamps(call.inputs))

    def versions(self, call: Call) -> list[int]:
        """Returns the versions of all weights, frozen or not."""
        return [version(call.inputs[i]) for i in self._weights if not call.inputs[i].is_inference()]

    def can_copy(self, call: Call) -> bool:
        weights = (call.inputs[i] for i in self._weights)
        return all(
            is_plain(weight) and pins.can_pin(weight.untyped_storage()) for weight in weights
        )

    def copy_of(self, call: Call, pinned: contextlib.ExitStack) -> Call | None:
        """Makes the call safe to read after it has returned, for as long as `pinned` is open."""
        if not pinned.enter_context(call.binding.pinned()):
            return None
        own = self.copy_of_values(call)
        for position in self._weights.difference(call.binding.frozen):
            pinned.enter_context(pins.pinned(call.inputs[position].untyped_storage()))
            own[position] = borrow(call.inputs[position])
        return call._replace(inputs=[own.get(i, given) for i, given in enumerate(call.inputs)])

    def copy_of_values(self, call: Call) -> dict[int, Any]:
        """Copies the arguments that are no weights, by position."""
        others = ((i, given) for i, given in enumerate(call.inputs) if i not in self._weights)
        return {i: given.clone() if torch.is_tensor(given) else given for i, given in others}
