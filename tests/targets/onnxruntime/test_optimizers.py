import re

import torch

from fxsplit_backend.targets import OnnxRuntime
from fxsplit_backend.targets.onnxruntime.optimizers import ALLOWED


def test_only_the_allowed_optimizers_run(capfd):
    options = {"targets": [OnnxRuntime(config={"log_severity_level": 0})], "cache_dir": None}
    torch.compile(lambda x: x.sin(), backend="fxsplit", options=options)(torch.ones(3))
    ran = set(re.findall(r"GraphTransformer (\w+) modified", capfd.readouterr().err))
    assert "ConstantFolding" in ran and ran <= set(ALLOWED)
