"""The suite on each built-in target and on the example. conftest.py marks most cuts as slow."""

from examples.numpy_target import NumPy
from fxsplit_backend.testing import Conformance


class TestOpenVINO(Conformance):
    target = "openvino"


class TestOnnxRuntime(Conformance):
    target = "onnxruntime"


class TestInductor(Conformance):
    target = "inductor"


class TestEager(Conformance):
    target = "eager"


class TestNumPyExample(Conformance):
    target = NumPy()
