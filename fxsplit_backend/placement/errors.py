"""What placement raises."""

from fxsplit_backend.errors import FxsplitError


class PlacementError(FxsplitError, ValueError):
    """The model cannot be placed, loaded or run as was asked."""
