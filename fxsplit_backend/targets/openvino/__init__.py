"""OpenVINO as a target."""

from collections.abc import Mapping
from typing import Any

from fxsplit_backend.options import Precision
from fxsplit_backend.target import Region
from fxsplit_backend.targets.ir.call import Call, Session
from fxsplit_backend.targets.ir.entry import Entry
from fxsplit_backend.targets.ir.program import Program
from fxsplit_backend.targets.ir.target import IrTarget
from fxsplit_backend.targets.kernels import KernelTime


class OpenVINO(IrTarget):
    """`config` holds OpenVINO's own properties, such as `{"INFERENCE_NUM_THREADS": 4}`."""

    name = "openvino"
    int_bits = 24
    loses_nans = frozenset(
        "relu clamp maximum minimum exp amax amin max_pool softmax log_softmax".split()  # noqa: SIM905
    )

    def __init__(self, device: str = "CPU", config: Mapping[str, Any] | None = None) -> None:
        from fxsplit_backend.targets.openvino import engine

        self._device, self._config = device, dict(config or {})
        engine.check_settings(device, self._config)

    def describe(self) -> str:
        from fxsplit_backend.targets.openvino import engine

        return engine.describe()

    def precision_obstacle(self, precision: Precision) -> str | None:
        from fxsplit_backend.targets.openvino import engine

        fast = engine.has_instructions(self._device, precision)
        return None if fast else f"this {self._device} has no {precision} arithmetic"

    def compile(self, program: Program, entry: Entry) -> Session:
        from fxsplit_backend.targets.openvino.session import OpenVinoSession

        return OpenVinoSession(program, self._device, self._config, entry)

    def kernel_times(self, region: Region, calls: int) -> list[KernelTime]:
        from fxsplit_backend.targets.openvino.session import OpenVinoSession

        program, ports = self.program_for(region)
        if not program.results:
            return []
        config = {**self._config, "PERF_COUNT": True}
        session = OpenVinoSession(program, self._device, config, Entry())
        call = Call(program, ports, session)
        return session.kernel_times(lambda: call(*region.example_inputs), calls)
