"""ONNX Runtime as a target."""

from collections.abc import Mapping, Sequence
from typing import Any

from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.quantization.layers import LayerKind
from fxsplit_backend.ir.quantization.recipes import Kernels
from fxsplit_backend.target import INTEGER_BITS, KernelTime, Precision, Region
from fxsplit_backend.targets.ir_target import IrTarget
from fxsplit_backend.targets.ir_target.cache_entry import Entry
from fxsplit_backend.targets.ir_target.call import Call, Session
from fxsplit_backend.targets.ir_target.process import has_vnni


class OnnxRuntime(IrTarget):
    """`providers` are execution providers as ONNX Runtime takes them: names, or (name, options).

    `config` holds attributes of its `SessionOptions`, such as `{"intra_op_num_threads": 4}`, and
    its configuration entries, whose keys have a dot.
    """

    name = "onnxruntime"
    # Some of its int64 kernels compare 32 bits at a time, or go through float64.
    int_bits = 31
    loses_nans = frozenset({"amax", "amin", "max_pool", "softmax", "log_softmax"})
    loses_tails = frozenset({"sigmoid", "silu"})

    def __init__(
        self,
        providers: Sequence[Any] | str = ("CPUExecutionProvider",),
        config: Mapping[str, Any] | None = None,
    ) -> None:
        from fxsplit_backend.targets.onnxruntime import engine

        self._providers = [providers] if isinstance(providers, str) else list(providers)
        self._config = dict(config or {})
        engine.check_settings(self._providers, self._config)

    @property
    def is_on_cpu(self) -> bool:
        return self._providers == ["CPUExecutionProvider"]

    def describe(self) -> str:
        from fxsplit_backend.targets.onnxruntime import engine

        return engine.describe()

    def precision_obstacle(self, precision: Precision) -> str | None:
        if precision not in INTEGER_BITS:
            return super().precision_obstacle(precision)
        return None if self.is_on_cpu else f"{precision} is for the CPU provider alone"

    def integer_kernels(self) -> Kernels:
        kinds = frozenset[LayerKind](["linear"])
        return Kernels(kinds, has_groups=True, has_weights_only=False, saturates=not has_vnni())

    def compile(self, program: Program, entry: Entry) -> Session:
        from fxsplit_backend.targets.onnxruntime.session import OnnxSession

        return OnnxSession(program, self._providers, self._config, entry)

    def kernel_times(self, region: Region, calls: int) -> list[KernelTime]:
        from fxsplit_backend.targets.onnxruntime.session import profiled_session

        program, ports = self.program_for(region)
        if not program.results:
            return []
        with profiled_session(program, self._providers, self._config) as session:
            call = Call(program, ports, session)
            return session.kernel_times(lambda: call(*region.example_inputs), calls)
