"""What the targets that go through the IR have in common."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch.fx import Node

from fxsplit_backend.ir import verdicts
from fxsplit_backend.ir.memory import trim_heap
from fxsplit_backend.ir.passes import Pass, run_passes
from fxsplit_backend.ir.passes.accuracy import keep_tails, spell_long_log_softmax, sum_in_stages
from fxsplit_backend.ir.passes.guards import place_guards
from fxsplit_backend.ir.passes.nans import keep_nans
from fxsplit_backend.ir.passes.precision import keep_bfloat16, part_of_each_layer, reduce_parts
from fxsplit_backend.ir.passes.rewrites import merge_duplicates, simplify
from fxsplit_backend.ir.program import Padding, Port, Program
from fxsplit_backend.ir.quantization import prequantized
from fxsplit_backend.ir.quantization.recipes import Kernels
from fxsplit_backend.ir.quantization.rewrite import apply_mix
from fxsplit_backend.ir.rows.padding import skip_padding
from fxsplit_backend.ir.rows.picked import compute_picked_rows
from fxsplit_backend.ir.translate import translate
from fxsplit_backend.target import Abilities, Precision, Region, Spec, Target
from fxsplit_backend.targets.ir_target.cache_entry import Entry
from fxsplit_backend.targets.ir_target.call import Call, Session
from fxsplit_backend.targets.ir_target.stored import SavedEntry, StoredProgram, outline_of

#: An engine is not worth freeing if its own weights are below this share of its shared ones.
_NOTABLE = 1 / 8
_WORTH_TRIMMING = 16 << 20


class IrTarget(Target):
    """A subclass states how its engine differs from PyTorch, and compiles programs."""

    has_own_threads = True

    #: The engine's integer arithmetic is exact for magnitudes below 2 to this power.
    int_bits: ClassVar[int]
    #: The operations in which the engine loses a NaN or an infinity.
    loses_nans: ClassVar[frozenset[str]]
    #: The functions whose small results it computes with a large relative error.
    loses_tails: ClassVar[frozenset[str]]

    @property
    def abilities(self) -> Abilities:
        # A subclass's own `lower` may edit the weights, and we cannot store what it returns.
        has_our_lower = type(self).lower is IrTarget.lower
        return replace(
            super().abilities,
            borrows_weights=has_our_lower,
            reads_inputs_in_place=self.is_on_cpu,
            computes_on_host_device=self.is_on_cpu,
            is_timed_on_cpu=self.is_on_cpu,
            int_bits=self.int_bits,
            gains_from_fixed_sizes=True,
            computes_picked_rows=True,
            low_precision=self,
            storage=self if has_our_lower else None,
        )

    @property
    @abstractmethod
    def is_on_cpu(self) -> bool: ...

    @abstractmethod
    def compile(self, program: Program, entry: Entry) -> Session: ...

    @abstractmethod
    def integer_kernels(self) -> Kernels: ...

    def adapt(self, program: Program, examples: Sequence[Any], spec: Spec) -> None:
        """Rewrites for this engine alone."""

    def precision_obstacle(self, precision: Precision) -> str | None:
        return f"the {self.name} target computes in float32 alone"

    def parts_of_layers(self, region: Region) -> list[int]:
        return list(part_of_each_layer(self.program_for(region)[0]).values())

    def refusal(self, node: Node) -> str | None:
        return verdicts.refusal(node, self.int_bits)

    def lower(self, region: Region) -> Callable[..., Any]:
        program, ports = self.program_for(region)
        if not program.results:
            return Call(program, ports, _Idle())
        spec = region.spec or Spec(self)
        self.adapt(program, region.example_inputs, spec)
        entry = Entry(spec.cache)
        call = Call(program, ports, self.compile(program, entry))
        call.outline = outline_of(program, dict(region.module.named_buffers()))
        own, shared = program.size_of("constant"), program.size_of("shared")
        call.notes, call.copies_weights = entry.notes, own > _NOTABLE * shared
        call.read_cached, call.padding = entry.reader(), program.padding
        if program.picked:
            count, share = program.picked
            call.notes["picked rows"] = {
                "linear_layers": count,
                "share_of_weights": round(share, 3),
            }
        if own > _WORTH_TRIMMING:
            trim_heap()
        return call

    def store(self, function: Call) -> StoredProgram | None:
        export = function.read_cached() if function.read_cached else None
        export = function.session.export() if export is None else export
        if function.outline is None or export is None:
            return None
        return StoredProgram(function.outline, function.ports, export, function.copies_weights)

    def restore(self, stored: StoredProgram, weights: Mapping[str, torch.Tensor]) -> Call:
        program = stored.program(weights)
        call = Call(program, stored.ports, self.compile(program, SavedEntry(export=stored.export)))
        call.copies_weights = stored.copies_weights
        return call

    def program_for(self, region: Region) -> tuple[Program, list[Port]]:
        """The program, before `adapt`, and the ports of the region's results."""
        program = translate(region.module)
        ports = program.result_ports
        kept = [index for index, port in enumerate(ports) if 0 not in port.sizes]
        program.results = [program.results[index] for index in kept]
        program.result_ports = [ports[index] for index in kept]
        fewer_rows: dict[str, Pass] = {
            "compute_picked_rows": compute_picked_rows,
            "skip_padding": partial(skip_padding, packs=partial(_packs, region)),
        }
        passes: dict[str, Pass] = {"simplify": partial(simplify, fewer_rows=fewer_rows)}
        if codes := [tensor for tensor in region.module.buffers() if tensor.dtype is torch.int8]:
            passes = prequantized.passes_around(passes, codes, self.integer_kernels())
        passes |= {
            "spell_long_log_softmax": spell_long_log_softmax,
            "keep_nans": partial(keep_nans, losing=self.loses_nans),
            "keep_tails": partial(keep_tails, losing=self.loses_tails),
            "sum_in_stages": sum_in_stages,
            "place_guards": partial(place_guards, int_bits=self.int_bits),
            "merge_duplicates": merge_duplicates,
        }
        if (spec := region.spec) and spec.mix:
            passes["apply_mix"] = partial(apply_mix, mix=spec.mix, kernels=self.integer_kernels())
            passes["merge_rounded_inputs"] = merge_duplicates
        elif spec and spec.precision:
            passes["reduce_parts"] = partial(
                reduce_parts, precision=spec.precision, parts=spec.reduced
            )
        stored = {value.attrs.get("stored") for value in program.values()}
        if torch.bfloat16 in stored and not self.precision_obstacle("bf16"):
            passes["keep_bfloat16"] = keep_bfloat16
        run_passes(program, passes)
        return program, ports


def _packs(region: Region, padding: Padding) -> bool:
    """A region with no spec is for a calibration, which padding would skew."""
    packed = True if region.spec is None else region.spec.packed
    return padding.is_in(region.example_inputs) if packed is None else packed


class _Idle:
    """The session of a region whose results have no elements."""

    def run(self, *_arrays: Any) -> None:
        pass

    def export(self) -> None:
        pass
