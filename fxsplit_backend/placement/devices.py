"""Devices, and sizes as people write them."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from numbers import Integral, Real

from fxsplit_backend.placement.errors import PlacementError

_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*(?:([kmgtp])(i?))?(?:b|bytes?)?")


def parse_size(text: str) -> int:
    """`80GB` and `80G` are 80 * 1000**3 bytes, and `80 GiB` is 80 * 1024**3. Case is ignored."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        hint = ", with a point for decimals and no comma" if "," in text else ""
        raise PlacementError(f"{text!r} is not a size: write it like 80GB or 1.5 GiB{hint}")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def check_rate(name: str, rate: object) -> None:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
        raise PlacementError(f"{name} must be a finite number above zero, not {rate!r}")


@dataclass(frozen=True, init=False)
class Device:
    """`logical_id` defaults to the device's position in the list given to `place`.

    The default rates are about those of one CPU core.
    """

    name: str
    available_mem_bytes: int
    logical_id: int | None
    _: KW_ONLY
    flops_per_sec: float
    mem_bytes_per_sec: float

    def __init__(
        self,
        name: str,
        available_mem_bytes: float | str,
        logical_id: int | None = None,
        *,
        flops_per_sec: float = 1e11,
        mem_bytes_per_sec: float = 2e10,
    ) -> None:
        if not isinstance(name, str):
            raise PlacementError(f"a device's name must be a string, not {name!r}")
        memory = available_mem_bytes
        memory = parse_size(memory) if isinstance(memory, str) else memory
        check_rate(f"the memory of {name}", memory)
        check_rate(f"flops_per_sec of {name}", flops_per_sec)
        check_rate(f"mem_bytes_per_sec of {name}", mem_bytes_per_sec)
        if logical_id is not None and (not isinstance(logical_id, Integral) or logical_id < 0):
            raise PlacementError(f"the logical id of {name} must be 0 or more, not {logical_id!r}")
        vars(self).update(
            name=name,
            available_mem_bytes=int(memory),
            logical_id=None if logical_id is None else int(logical_id),
            flops_per_sec=float(flops_per_sec),
            mem_bytes_per_sec=float(mem_bytes_per_sec),
        )


def by_logical_id(devices: Iterable[Device]) -> dict[int, Device]:
    """The devices in the order given, each with its logical id filled in."""
    given = list(devices) if isinstance(devices, Iterable) else []
    if not given or not all(isinstance(device, Device) for device in given):
        raise PlacementError(
            f"devices must be a list of one or more Device(name, bytes), not {devices!r}"
        )
    ids = [i if device.logical_id is None else device.logical_id for i, device in enumerate(given)]
    repeated, count = Counter(ids).most_common(1)[0]
    if count > 1:
        names = ", ".join(d.name for d, i in zip(given, ids, strict=True) if i == repeated)
        raise PlacementError(f"the devices {names} have the same logical id, {repeated}")
    return {i: dataclasses.replace(d, logical_id=i) for i, d in zip(ids, given, strict=True)}
