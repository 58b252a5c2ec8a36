"""Imports ONNX Runtime with its telemetry off, and checks its settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from fxsplit_backend.errors import nearest
from fxsplit_backend.targets.ir_target.process import EngineProcess, default_in_environment
from fxsplit_backend.targets.onnxruntime.optimizers import DISABLED
from fxsplit_backend.targets.threads import engine_threads


def _import_engine() -> tuple[Any, Any]:
    try:
        with default_in_environment("ORT_DISABLE_TELEMETRY", "1"):
            import onnx
            import onnxruntime
    except ImportError as error:
        message = "the onnxruntime target needs an extra: pip install 'fxsplit[onnxruntime]'"
        raise ImportError(message) from error
    onnxruntime.disable_telemetry_events()
    return onnx, onnxruntime


onnx, ort = _import_engine()
PROCESS = EngineProcess("ONNX Runtime")


def describe() -> str:
    return f"ONNX Runtime {ort.__version__}; providers: {', '.join(ort.get_available_providers())}"


def check_settings(providers: Sequence[Any], config: Mapping[str, Any]) -> None:
    present = ort.get_available_providers()
    for name in (entry if isinstance(entry, str) else entry[0] for entry in providers):
        if name not in present:
            raise ValueError(
                f"ONNX Runtime has no provider {name!r} here; it has {', '.join(present)}"
            )
    known = [k for k, member in vars(ort.SessionOptions).items() if isinstance(member, property)]
    for key in config:
        if "." not in key and key not in known:
            raise ValueError(f"ONNX Runtime has no session setting {key!r}.{nearest(key, known)}")
    session_options(config, fixed_shapes=True)


def session_options(config: Mapping[str, Any], *, fixed_shapes: bool) -> Any:
    """The user's settings over ours."""
    ours = {
        "intra_op_num_threads": engine_threads(),
        # It keeps a memory pattern for every shape, without a bound.
        "enable_mem_pattern": fixed_shapes,
        "log_severity_level": 4,
        # Its threads would go on spinning on the cores that the next piece needs.
        "session.force_spinning_stop": "1",
        "optimization.disable_specified_optimizers": ";".join(DISABLED),
    }
    options = ort.SessionOptions()
    for key, value in {**ours, **config}.items():
        if "." in key:
            options.add_session_config_entry(key, str(int(value) if type(value) is bool else value))
        else:
            setattr(options, key, value)
    return options
