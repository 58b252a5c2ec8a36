"""An optimized model as one file: its packed weights, its graph, and the graph's length.

ONNX Runtime maps the weights from that file, so it neither copies nor packs them again.
"""

import contextlib
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fxsplit_backend.files.whole import scratch_folder
from fxsplit_backend.targets.onnxruntime.engine import onnx

_LENGTH = struct.Struct("<Q")
#: A weight's own, and those of its packed forms, which read "key|offset;length;checksum|...".
_OFFSETS = re.compile(r"^\d+$|(?<=\|)\d+(?=;)")


@contextlib.contextmanager
def writing(path: Path, options: Any) -> Iterator[None]:
    """A session that is made with `options` inside the block writes its model to `path`."""
    graph = path.with_name("graph-" + path.name)  # The weights must be in its folder.
    options.optimized_model_filepath = str(graph)
    entry = options.add_session_config_entry
    entry("session.optimized_model_external_initializers_file_name", path.name)
    entry("session.save_external_prepacked_constant_initializers", "1")
    try:
        yield
        contents = graph.read_bytes()
        with path.open("ab") as file:
            file.write(contents + _LENGTH.pack(len(contents)))
    finally:
        graph.unlink(missing_ok=True)


@contextlib.contextmanager
def scratch_file() -> Iterator[Path]:
    """An empty private file for the block. It avoids /tmp, which many systems keep in memory."""
    folder = tempfile.gettempdir()
    if folder == "/tmp" and os.access("/var/tmp", os.W_OK):
        folder = "/var/tmp"
    with scratch_folder(Path(folder)) as scratch:
        (path := scratch / "engine").touch()
        yield path


def mapped(path: Path) -> np.ndarray:
    """The file's bytes, which take no memory until they are read, and outlast its deletion."""
    if sys.platform != "win32":
        return np.memmap(path, np.uint8, "c")
    # Windows neither renames nor deletes a mapped file.
    with path.open("rb") as file, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        return np.asarray(np.memmap(copy, np.uint8, "c"))  # With no name for `read` to open.


def read(stored: np.ndarray, options: Any) -> bytes:
    """The model, for a session with `options`. Weights are copied unless `stored` is part of a
    mapped file that is still there."""
    name = getattr(stored, "filename", None)
    is_mapped = name is not None and Path(name).is_file()
    path = Path(str(name)).resolve() if is_mapped else Path("weights")
    start, end = _offset_of(stored) if is_mapped else 0, len(stored) - _LENGTH.size
    [length] = _LENGTH.unpack(stored[end:].tobytes())
    model = onnx.ModelProto.FromString(stored[end - length : end].tobytes())
    for weight in model.graph.initializer:
        for field in weight.external_data:
            if field.key == "location":
                field.value = path.name
            elif field.key == "offset" or field.key.startswith("prepacked"):
                field.value = _OFFSETS.sub(lambda found: str(int(found[0]) + start), field.value)
    if is_mapped:
        folder = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder, str(path.parent))
    else:
        options.add_external_initializers_from_files_in_memory([path.name], [stored], [end])
    return bytes(model.SerializeToString())


def _offset_of(part: np.ndarray) -> int:
    whole = part
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    return part.ctypes.data - whole.ctypes.data
