"""Benchmarks of fxsplit. Each command is a module: `python -m benchmarks.compare`."""

import os

# Both engines read these when first imported, and worker processes inherit them.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
