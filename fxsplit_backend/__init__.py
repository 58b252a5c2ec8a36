"""A torch.compile backend that runs what it can on an engine, and explains the rest."""

from fxsplit_backend.errors import Declined, FxsplitError, FxsplitWarning
from fxsplit_backend.preview import preview
from fxsplit_backend.report import Report, record
from fxsplit_backend.serving import accelerate, load, save, warm_up
from fxsplit_backend.split import SplitResult, split
from fxsplit_backend.target import Region, Target

__version__ = "0.2.0"

__all__ = [
    "Declined",
    "FxsplitError",
    "FxsplitWarning",
    "Region",
    "Report",
    "SplitResult",
    "Target",
    "__version__",
    "accelerate",
    "load",
    "preview",
    "record",
    "save",
    "split",
    "warm_up",
]
