from tests.serving.conftest import _without_gradients, file, saved, work

__all__ = ["_without_gradients", "file", "saved", "work"]
