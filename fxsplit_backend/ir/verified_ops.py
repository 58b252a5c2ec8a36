"""An engine gets an operator at a dtype only if the sweep has a passing sample of it there."""

import contextlib
import contextvars
import functools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.fx import Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import GROUPED_PRODUCTS, tensors_of
from fxsplit_backend.ir.value import Unsupported

#: The summary that `python -m fxsplit_backend.testing.sweep` writes.
SUMMARY = Path(__file__).with_name("verified_ops.json")

_allow_unverified = contextvars.ContextVar("allow_unverified", default=False)
allows_unverified = _allow_unverified.get


def entry_of(node: Node) -> str | None:
    """As in "aten.add int64", by the first tensor that is not a condition, or else the result.

    Narrower dtypes go by the one that they are computed in. Arithmetic on sizes has no entry.
    """
    if not isinstance(node.target, _torch.OpOverload) or node.target.name().startswith("aten::sym"):
        return None
    is_grouped = str(node.target) in GROUPED_PRODUCTS  # They share a rule.
    operator = torch.ops.aten._grouped_mm if is_grouped else node.target.overloadpacket
    inputs = () if operator is torch.ops.aten.where else node.all_input_nodes
    dtype = next((t.dtype for source in (*inputs, node) for t in tensors_of(source)), None)
    if dtype is None:
        return None
    kind = "bool" if dtype is torch.bool else "float32" if dtype.is_floating_point else "int64"
    return f"{operator} {kind}"


@functools.cache
def verified_entries() -> frozenset[str]:
    """The entries that passed on every engine, since the engines share their rules."""
    targets = json.loads(SUMMARY.read_text())["targets"].values()
    return frozenset.intersection(*(frozenset(target["operators"]) for target in targets))


def require_verified(node: Node) -> None:
    entry = entry_of(node)
    if entry is not None and not allows_unverified() and entry not in verified_entries():
        raise Unsupported(f"the operator sweep has not shown it to be right at {entry.split()[1]}")


@contextlib.contextmanager
def allow_unverified() -> Iterator[None]:
    """Lets the sweep try what has not been verified yet."""
    token = _allow_unverified.set(True)
    try:
        yield
    finally:
        _allow_unverified.reset(token)
