"""The options, as frozen data. `option_parser` makes them from the user's dict."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torch.fx.passes.operator_support import OperatorSupportBase

from fxsplit_backend.files.cache import DEFAULT_MAX_BYTES, Cache, default_folder
from fxsplit_backend.options.profiler import ProfilerSettings
from fxsplit_backend.target import Precision, Target

ACC_PREFIX = "_run_on_acc_"
REPORT_SUFFIXES = (".txt", ".json", ".html", ".dot")
#: Other values of these options change no trace, no plan and no engine.
OF_SERVING = frozenset(
    {"on_miss", "on_error", "verify", "cache_dir", "cache_max_bytes", "repro_dir"}
    | {"progress", "nvtx", "profiler", "report"}
)


@dataclass(frozen=True)
class Options:
    """The meaning of each field is in docs/options.md."""

    targets: tuple[Target, ...] | Literal["auto"] = "auto"
    exclude_ops: frozenset[str] = frozenset()
    exclude_modules: tuple[str | type, ...] = ()
    operator_support: OperatorSupportBase | None = None
    min_acc_module_size: int = 1
    max_acc_splits: int = -1
    skip_fusion: bool = False
    allow_non_tensor: bool = False
    move_non_tensor_nodes_on_boundary: bool = False
    non_acc_submodule_name: str = "_run_on_cpu_"
    on_error: Literal["fallback", "raise"] = "fallback"
    on_miss: Literal["compile", "background", "eager", "raise"] = "compile"
    require_full: bool = False
    verify: bool = True
    freeze_weights: bool = True
    precision: Precision | None = None
    tolerance: float = 2e-2
    skip_padding: bool = False
    autotune: bool = False
    cache_dir: Path | None = field(default_factory=default_folder)
    cache_max_bytes: int = DEFAULT_MAX_BYTES
    repro_dir: Path | None = None
    progress: bool = True
    nvtx: bool = True
    profiler: ProfilerSettings | None = None
    report: Path | None = None
    #: torch.compile's `mode`, which is not a key of the dict.
    mode: str = "default"

    @property
    def cache(self) -> Cache | None:
        return None if self.cache_dir is None else Cache(self.cache_dir, self.cache_max_bytes)
