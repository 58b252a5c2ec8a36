"""The built-in targets. An engine is imported when its target is made, not before."""

from fxsplit_backend.targets.cudagraphs import CudaGraphs
from fxsplit_backend.targets.cudnn import CuDNN
from fxsplit_backend.targets.eager import Eager
from fxsplit_backend.targets.inductor import Inductor
from fxsplit_backend.targets.onnxruntime import OnnxRuntime
from fxsplit_backend.targets.openvino import OpenVINO

__all__ = ["CuDNN", "CudaGraphs", "Eager", "Inductor", "OnnxRuntime", "OpenVINO"]
