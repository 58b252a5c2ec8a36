"""OpenVINO as a target."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxsplit_backend.ir.passes import Pass, run_passes
from fxsplit_backend.ir.passes.rewrites import merge_duplicates
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.quantization.layers import LayerKind
from fxsplit_backend.ir.quantization.recipes import Kernels
from fxsplit_backend.kv_cache.passes import (
    fills_a_cache,
    read_caches_in_place,
    spell_single_queries,
)
from fxsplit_backend.target import INTEGER_BITS, KernelTime, Precision, Region, Spec
from fxsplit_backend.targets.ir_target import IrTarget
from fxsplit_backend.targets.ir_target.cache_entry import Entry
from fxsplit_backend.targets.ir_target.call import Call, Session
from fxsplit_backend.targets.ir_target.process import has_vnni
from fxsplit_backend.targets.openvino import (
    fusion_barriers,
    halves,
    integers,
    panels,
    rotary,
    shared,
    windows,
    winograd,
)

#: So many engines of one model may each have a copy of its small layers, which is faster.
_MOST_COPIES = 2
#: A chat seldom has a length twice, and the kernels for one take megabytes.
_FEW_KERNELS = {"CPU_RUNTIME_CACHE_CAPACITY": 100}


class OpenVINO(IrTarget):
    """`config` holds OpenVINO's own properties, such as `{"INFERENCE_NUM_THREADS": 4}`.

    Without `share_weights`, each graph has the engine pack all its weights into a copy of its own.
    """

    name = "openvino"
    int_bits = 24
    loses_nans = frozenset(
        "relu clamp maximum minimum exp amax amin max_pool softmax log_softmax".split()  # noqa: SIM905
    )
    loses_tails = frozenset({"erf"})

    def __init__(
        self,
        device: str = "CPU",
        config: Mapping[str, Any] | None = None,
        *,
        share_weights: bool = True,
    ) -> None:
        from fxsplit_backend.targets.openvino import engine

        self._device, self._config = device, dict(config or {})
        self._share_weights = share_weights
        engine.check_settings(device, self._config)

    @property
    def is_on_cpu(self) -> bool:
        return self._device == "CPU"

    def describe(self) -> str:
        from fxsplit_backend.targets.openvino import engine

        return engine.describe()

    def precision_obstacle(self, precision: Precision) -> str | None:
        from fxsplit_backend.targets.openvino import engine

        if precision in INTEGER_BITS:
            return None if self.is_on_cpu else f"{precision} is for the CPU alone"
        fast = engine.has_instructions(self._device, precision)
        return None if fast else f"this {self._device} has no {precision} arithmetic"

    def integer_kernels(self) -> Kernels:
        kinds = frozenset[LayerKind](("linear", "convolution", "table"))
        return Kernels(
            kinds,
            has_groups=has_vnni(),
            has_weights_only=True,
            saturates=not has_vnni(),
            fuses_rounding=True,
        )

    def adapt(self, program: Program, examples: Sequence[Any], spec: Spec) -> None:
        has_a_cache = fills_a_cache(program)  # Its attention may be spelled out below.
        if self.is_on_cpu:
            caches = functools.partial(read_caches_in_place, examples=examples, plain=spec.plain)
            passes: dict[str, Pass] = {
                "read_caches_in_place": caches,
                "spell_single_queries": lambda p: p.rewrite(spell_single_queries),
                "rotary": lambda p: p.rewrite(rotary.with_swapped_halves),
                "merge_masks": merge_duplicates,
            }
            run_passes(program, passes)
        run_passes(program, {"windows": lambda p: p.rewrite(windows.settled)})
        run_passes(program, {"round_before_pooling": integers.round_before_pooling})
        if not has_vnni():
            run_passes(program, {"products_as_convolutions": integers.products_as_convolutions})
        run_passes(program, fusion_barriers.BARRIERS)
        # Another device would be sent the shared weights on every call. Arm has not been measured.
        on_x86 = self.is_on_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        if self._share_weights and on_x86:
            if has_a_cache and not program.caches:
                run_passes(program, {"halves_in_place": lambda p: p.rewrite(halves.in_place)})
            self._share(program, examples, spec)
        is_of_a_chat = self.is_on_cpu and (program.caches or has_a_cache)
        settings = {**integers.settings_for(program), **(_FEW_KERNELS if is_of_a_chat else {})}
        program.settings = tuple(settings.items())

    def _share(self, program: Program, examples: Sequence[Any], spec: Spec) -> None:
        if not spec.plain:
            run_passes(program, {"winograd": lambda p: winograd.use_where_it_pays(p, examples)})
        in_panels = functools.partial(
            panels.in_panels, may_copy=spec.copies < _MOST_COPIES, is_a_step=bool(program.caches)
        )
        passes: dict[str, Pass] = {
            "channels_last_longer": lambda p: p.rewrite(winograd.channels_last_longer),
            "panels": lambda p: p.rewrite(in_panels),
            "tables_in_place": lambda p: p.rewrite(shared.table_in_place),
            "merge_duplicates": merge_duplicates,
        }
        run_passes(program, passes)

    def compile(self, program: Program, entry: Entry) -> Session:
        from fxsplit_backend.targets.openvino.session import OpenVinoSession

        return OpenVinoSession(program, self._device, self._config, entry)

    def kernel_times(self, region: Region, calls: int) -> list[KernelTime]:
        from fxsplit_backend.targets.openvino.session import OpenVinoSession

        program, ports = self.program_for(region)
        if not program.results:
            return []
        self.adapt(program, region.example_inputs, region.spec or Spec(self))
        config = {**self._config, "PERF_COUNT": True}
        session = OpenVinoSession(program, self._device, config, Entry())
        call = Call(program, ports, session)
        return session.kernel_times(lambda: call(*region.example_inputs), calls)
