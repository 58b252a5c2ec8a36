"""Gives each node its origin: the paths of its modules, and a source line."""

import inspect
import itertools
import os
import re
import traceback
from pathlib import Path

import torch
from torch.fx import GraphModule, Node
from torch.nn import Module

from fxsplit_backend import _torch
from fxsplit_backend.graph.origin import modules_of
from fxsplit_backend.graph.values import (
    all_nodes,
    is_call,
)


def name_modules(graph: GraphModule, enclosing: list[Module]) -> list[Module]:
    """Give each node's modules their paths from the outermost one. Returns the modules in use.

    Dynamo's paths start at the traced frame, and leave out the modules around that frame.
    """
    paths = {id(m): path for path, m in enclosing[0].named_modules()} if enclosing else {}
    around = {str(id(m)): (paths.get(id(m), ""), type(m)) for m in enclosing}
    used = dict.fromkeys(enclosing)
    renamed: dict[str, str] = {}
    by_id = {str(id(m)): m for outer in enclosing[:1] for m in outer.modules()}
    for node in all_nodes(graph):
        stack = dict(around)
        for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
            if path not in renamed:
                number = key.partition("@")[0]  # Dynamo's key is the module's id, and its call.
                if number not in by_id and (outer := _torch.outermost_module(path)) is not None:
                    by_id.update((str(id(m)), m) for m in outer.modules())
                module = by_id.get(number)
                renamed[path] = paths.get(id(module), _dotted(path))
                if module is not None:
                    used[module] = None
            stack[key] = (renamed[path], kind)
        if stack:
            node.meta["nn_module_stack"] = stack
    return list(used)


def give_source_lines(graph: GraphModule) -> None:
    """Dynamo leaves out torch.nn's frames, which for a bare `nn.Sequential` are all there are."""
    for node in all_nodes(graph):
        if is_call(node) and not node.stack_trace:
            node.stack_trace = "".join(traceback.format_list(_frames_for(node)[-1:]))


def _frames_for(node: Node) -> list[traceback.FrameSummary]:
    """The `forward` of each module that the node ran inside, or else the callers of torch."""
    forwards = [inspect.unwrap(getattr(kind, "forward", id)) for _, kind in modules_of(node)]
    if codes := [f.__code__ for f in forwards if hasattr(f, "__code__")]:
        return [traceback.FrameSummary(c.co_filename, c.co_firstlineno, c.co_name) for c in codes]
    stack = traceback.extract_stack()
    packages = Path(torch.__file__).parent, Path(__file__).parents[2]
    ours = tuple(f"{package}{os.sep}" for package in packages)
    return list(itertools.takewhile(lambda frame: not frame.filename.startswith(ours), stack))


def inherit_source_lines(graph: GraphModule) -> None:
    """A node that AOTAutograd added goes by the line of its input, or else that of its user."""
    calls = list(filter(is_call, graph.graph.nodes))
    neighbours = [(n, n.all_input_nodes) for n in calls] + [(n, n.users) for n in calls[::-1]]
    for node, others in neighbours:
        if not node.stack_trace:
            node.stack_trace = next((n.stack_trace for n in others if n.stack_trace), None)


def _dotted(path: str) -> str:
    """ "L['model']._modules['layers'][0]" becomes "model.layers.0"; a leading "self" is dropped."""
    words = re.findall(r"\w+", path)
    words = [w for w in words[words[:1] in (["L"], ["G"]) :] if w != "_modules"]
    return ".".join(words[words[:1] == ["self"] :])
