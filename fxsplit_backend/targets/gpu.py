"""What the `cudagraphs` and `cudnn` targets share. They plan anywhere, and run on a GPU alone."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from fxsplit_backend._torch.cuda import depends_on_data
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.graph.values import tensors_of, value_of
from fxsplit_backend.target import Target


class GpuTarget(Target):
    def check_machine(self) -> None:
        """Raises FxsplitError if this process could plan for the target but not run it."""
        if (absence := _why_no_gpu()) is not None:
            raise FxsplitError(
                f"the {self.name} target needs an NVIDIA GPU, and there is none: {absence}. Choose "
                "another target, or see this one's plan with fxsplit_backend.preview and a model "
                "and inputs on the meta device."
            )

    def describe(self) -> str:
        if (absence := _why_no_gpu()) is not None:
            devices = f"plans only, because {absence}"
        else:
            names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
            devices = f"CUDA {torch.version.cuda}, {', '.join(names)}"
        return f"has not yet run on a GPU; {devices}"


def check_machine(targets: Iterable[Target]) -> None:
    """Call it before planning, or the host would take every node and the run would seem to work."""
    for target in targets:
        if isinstance(target, GpuTarget):
            target.check_machine()


def _why_no_gpu() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "CUDA finds no device"


def tensors_around(node: Node) -> list[torch.Tensor]:
    return [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]


def off_gpu(node: Node) -> str | None:
    """A meta tensor stands for one on the GPU. Of a tuple, only the parts in use count."""
    used = [source for source in node.all_input_nodes if not _is_tuple(source)]
    made = node.users if _is_tuple(node) else [node]
    devices = {tensor.device for each in (*used, *made) for tensor in tensors_of(each)}
    if others := sorted({device.type for device in devices} - {"cuda", "meta"}):
        return f"it has a {others[0].upper()} tensor, and the target runs on the GPU alone"
    return "its tensors are on several GPUs" if len(devices) > 1 else None


def data_dependent(node: Node) -> str | None:
    if depends_on_data([value_of(each) for each in (node, *node.all_input_nodes)]):
        return "it has a data-dependent shape or number, which only the host can wait for"
    return None


def _is_tuple(node: Node) -> bool:
    return isinstance(value_of(node), tuple | list)


def at_least_one(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return value
