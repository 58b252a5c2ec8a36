"""The interface between fxsplit and an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.fx import GraphModule, Node

from fxsplit_backend.files.cache import Cache

Precision = Literal["bf16", "f16", "int8", "int4"]
INTEGER_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Spec:
    """All that may vary between the engines of one region."""

    target: "Target"
    cache: Cache | None = None
    #: The precision to compute in, and the parts of the region's layers to compute in it.
    precision: Precision | None = None
    reduced: frozenset[int] = frozenset()
    #: For an integer precision, the `Mix` of its layers' recipes instead.
    mix: Any = None
    #: How many other engines of the target have a copy of their own of the same weights.
    copies: int = 0
    #: Whether to do without the faster methods that suit only some values.
    plain: bool = False
    #: Numbers for the region's changing sizes, if the engine is for one shape alone.
    sizes: tuple[int, ...] = ()
    #: Whether it is for a batch of one alone, with KV caches of any length.
    is_single: bool = False


@dataclass(frozen=True)
class Region:
    """The part of an acc piece that its target has to compute.

    `module` is a functional ATen graph, the target's own to edit, with frozen weights as
    attributes and a traced value in each node's `meta["val"]`. It takes tensors of any strides
    (and an int or float for a size that the target refused to compute), and returns a tuple of new
    tensors. fxsplit gives the results their traced strides, and makes the views of them.

    `example_inputs` are the real arguments of the first call. They belong to the caller.
    """

    module: GraphModule
    example_inputs: tuple[Any, ...]
    #: For the built-in targets. It is no part of the public interface.
    spec: Spec | None = field(default=None, kw_only=True, repr=False, compare=False)


class Target(ABC):
    """An engine. A subclass sets `name` and writes `refusal` and `lower`."""

    name: str

    #: Whether weights arrive as attributes of `Region.module`, rather than as its inputs.
    freezes_weights: bool = True

    #: Whether the engine has CPU threads of its own. If so, PyTorch's are kept out of their way.
    has_own_threads: bool = False

    @abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Why the engine cannot run this node, or None to accept it.

        Accepting a node that returns a tuple also accepts the `getitem` nodes that unpack it.
        """

    @abstractmethod
    def lower(self, region: Region) -> Callable[..., Any]:
        """Compile the region into a function that is called exactly as `region.module` is.

        The function may be called from several threads at once. It leaves its inputs unchanged,
        returns memory that it never uses again, and may raise `Declined` for a call.
        Several threads may also be in `lower` at once, each with a region of its own.
        """

    def describe(self) -> str:
        """The engine's version and devices, in one line, for `fxsplit targets`."""
        return ""
