"""A strategy turns a cost model into a layout."""

from collections.abc import Callable

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.strategies.balanced import balanced
from fxsplit_backend.placement.strategies.cost_aware import cost_aware
from fxsplit_backend.placement.strategies.kl_based import kl_based
from fxsplit_backend.placement.strategies.size_based import size_based
from fxsplit_backend.placement.strategies.sparse_nn import sparse_nn

#: Those that search. `aot_based` takes the user's maps instead.
SEARCHES: dict[str, Callable[[CostModel], Layout]] = {
    "balanced": balanced,
    "size_based": size_based,
    "sparse_nn": sparse_nn,
    "cost_aware": cost_aware,
    "kl_based": kl_based,
}

NAMES = (*SEARCHES, "aot_based")
