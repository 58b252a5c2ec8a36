"""Whether an engine can take a node. Like nodes of a graph are judged once."""

import functools
import weakref
from collections.abc import Callable, Hashable

from torch.fx import Graph, Node, map_arg

from fxsplit_backend._torch.fakes import Incomparable, describe
from fxsplit_backend.graph.values import CACHE, unpacked_from, value_of
from fxsplit_backend.ir.context import require_fitting_context
from fxsplit_backend.ir.eligibility import require_eligible
from fxsplit_backend.ir.passes.guards import place_guards
from fxsplit_backend.ir.translate import translate_alone
from fxsplit_backend.ir.value import Unsupported
from fxsplit_backend.ir.verified_ops import allows_unverified

_verdicts = weakref.WeakKeyDictionary[Graph, dict[Hashable, str | None]]()


def refusal(node: Node, int_bits: int) -> str | None:
    """`int_bits` are those of the engine's exact integer arithmetic."""
    try:
        key, known = _signature(node), _verdicts.setdefault(node.graph, {})
    except Incomparable:
        key, known = None, {}

    def once(question: Hashable, require: Callable[[], object]) -> str | None:
        if (found := known.get((question, key), ...)) is ...:
            found = known[question, key] = _reason(require)
        return found

    return (
        once(None, functools.partial(require_eligible, node))
        or _reason(functools.partial(require_fitting_context, node))
        or once(
            (int_bits, allows_unverified()), lambda: place_guards(translate_alone(node), int_bits)
        )
    )


def _reason(require: Callable[[], object]) -> str | None:
    try:
        require()
    except Unsupported as error:
        return str(error)
    return None


def _signature(node: Node) -> Hashable:
    """All that a rule may look at: the arguments, the traced values, and which results are used."""
    sources = node.all_input_nodes
    arguments = map_arg((node.args, node.kwargs), lambda n: {"node": sources.index(n)})
    values = [(value_of(each), CACHE in each.meta) for each in (*sources, node)]
    used = frozenset(user.args[1] if unpacked_from(user) else None for user in node.users)
    return node.op, node.target, describe((arguments, values), []), used
