"""Lists as users write them, in an option or in a target's own arguments."""

from typing import Any

from fxsplit_backend import _torch
from fxsplit_backend.errors import nearest


def items_of(value: Any) -> list[Any]:
    """One item stands for a list of one, so that a string is never read letter by letter."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def operators_in(value: Any) -> frozenset[str]:
    """Their names, as in "aten.gelu". Raises ValueError for one that does not exist."""
    return frozenset(map(_operator, items_of(value)))


def _operator(item: Any) -> str:
    if not isinstance(item, str):
        name = _torch.operator_name(item)
        if name is None:
            raise ValueError(
                f"expected an operator such as torch.ops.aten.gelu, or its name, got {item!r}"
            )
        return name
    name = item.strip().removeprefix("torch.ops.").replace("::", ".")
    known = _torch.operator_names()
    if name not in known:
        hint = nearest(name if "." in name else f"aten.{name}", known)
        raise ValueError(f"there is no operator {item!r}.{hint}")
    return name
