"""The interface between fxsplit and an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from torch import Tensor
from torch.fx import GraphModule, Node

from fxsplit_backend.files.cache import Cache

if TYPE_CHECKING:
    from fxsplit_backend.ir.program import Padding, Port, Program
    from fxsplit_backend.ir.quantization.recipes import Kernels, Mix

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
    #: For an integer precision, how each layer is quantized instead.
    mix: "Mix | None" = None
    #: How many other engines of the target have a copy of their own of the same weights.
    copies: int = 0
    #: Whether to do without the faster methods that suit only some values.
    plain: bool = False
    #: Numbers for the region's changing sizes, if the engine is for one shape alone.
    sizes: tuple[int, ...] = ()
    #: Whether it is for a batch of one alone, with KV caches of any length.
    is_single: bool = False
    #: Whether it leaves padding out, if it can. None means if the example has any.
    packed: bool | None = None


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


class Lowered:
    """A base for a function from `Target.lower` that has something to report about itself."""

    #: Facts for the report, such as whether the cache had it.
    notes: dict[str, Any]
    #: Whether it holds enough weights of its own to be worth freeing once it has been replaced.
    copies_weights: bool = False
    #: If the cache was given it, a function that reads it from there, or returns None.
    read_cached: Callable[[], Any] | None = None
    #: If it has attention with a mask, what becomes of padded positions.
    padding: "Padding | None" = None

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError


class Gauged(tuple[Any, ...]):
    """A call's results, with what the engine has measured in it: squares, each under a name."""

    readings: Sequence[tuple[Hashable, float]]

    def __new__(cls, results: Iterable[Any], readings: Iterable[Any]) -> "Gauged":
        made = super().__new__(cls, results)
        made.readings = list(readings)
        return made


@dataclass(frozen=True)
class KernelTime:
    """One kernel's mean time in a call. `nodes` names those of `Region.module` fused into it."""

    kernel: str
    nodes: tuple[str, ...]
    seconds: float


class LowPrecision(Protocol):
    """What the precision searches ask a target."""

    def precision_obstacle(self, precision: Precision) -> str | None:
        """Why the precision would be no faster here, or None if it would."""

    def parts_of_layers(self, region: Region) -> list[int]:
        """For each layer whose precision can be lowered, the part that it falls into."""

    def integer_kernels(self) -> "Kernels":
        """What the engine can compute in integers."""

    def program_for(self, region: Region) -> "tuple[Program, list[Port]]":
        """The region in the IR, where a `Mix` finds its layers, and the ports of its results."""


class Storage(Protocol):
    """Turns an engine into data that can be pickled, and back."""

    def store(self, function: Any) -> object:
        """Exports a function that `lower` has returned. None if that one cannot be exported."""

    def restore(self, stored: Any, weights: Mapping[str, Tensor]) -> Lowered:
        """`weights` are the region's frozen ones, by name, with the values that they had."""


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """All that a target may offer beyond `refusal` and `lower`. The default offers nothing."""

    #: It never writes a frozen weight, and reads one only in `lower` and in its calls. It then gets
    #: the model's own memory, and not a copy.
    borrows_weights: bool = False
    #: An input costs it nothing however large it is, so an embedding table need not be frozen.
    reads_inputs_in_place: bool = False
    #: It computes on the device that the tensors are on, so no link carries them at a cut.
    computes_on_host_device: bool = False
    #: It computes on the CPU and has finished when a call returns, so the clock can compare it
    #: with PyTorch.
    is_timed_on_cpu: bool = False
    #: Its integer arithmetic is exact for magnitudes below 2 to this power. 0 means unlimited.
    int_bits: int = 0
    #: An engine for one shape (`Spec.sizes`) or for a batch of one (`Spec.is_single`) may be
    #: faster, and is worth building.
    gains_from_fixed_sizes: bool = False
    #: It computes only the rows that are read, so a few rows of a tensor are its result, and no
    #: view that PyTorch makes of the whole.
    computes_picked_rows: bool = False
    #: `lower` may run in a background thread while other threads serve calls. False if it takes
    #: torch's process-wide compile state, or a device's stream.
    builds_in_background: bool = True
    #: It follows `Spec.precision`, `Spec.reduced` and `Spec.mix`.
    low_precision: LowPrecision | None = None
    #: `save` can keep its engines. Any other target lowers its regions again after `load`.
    storage: Storage | None = None
    #: Runs a region so many times on its example inputs, and returns its kernels in running order.
    kernel_times: Callable[[Region, int], list[KernelTime]] | None = None


class Target(ABC):
    """An engine. A subclass sets `name` and writes `refusal` and `lower`."""

    name: str

    #: Whether weights arrive as attributes of `Region.module`, rather than as its inputs.
    freezes_weights: bool = True

    #: Whether the engine has CPU threads of its own. If so, PyTorch's are kept out of their way.
    has_own_threads: bool = False

    @property
    def abilities(self) -> Abilities:
        """What it offers: by default nothing, but for a `kernel_times` method if it has one."""
        return Abilities(kernel_times=getattr(self, "kernel_times", None))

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
