import ast
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@dataclass
class Range:
    thread: str
    domain: str | None
    depth: int
    text: str
    closed: bool = False

    @property
    def fields(self):
        return ast.literal_eval(self.text)


@pytest.fixture(scope="session")
def nvtx_tool(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvtx") / "nvtx_tool.so"
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    subprocess.run(["cc", *flags, "-o", library, HERE / "nvtx_tool.c"], check=True)
    return library


@pytest.fixture(scope="session")
def nvtx_ranges(nvtx_tool):
    """The ranges that the tool saw in each of nvtx_scenarios.py's scenarios, by its name."""
    log = nvtx_tool.with_name("calls.txt")
    tool = {"NVTX_INJECTION64_PATH": str(nvtx_tool), "NVTX_TOOL_OUTPUT": str(log)}
    command = [sys.executable, HERE / "nvtx_scenarios.py"]
    subprocess.run(command, env=os.environ | tool, check=True)

    strings, scenarios, stacks = {"0": None}, {}, defaultdict(list)
    for line in log.read_text("utf-8").splitlines():
        match line.split(" ", 2 if line.startswith("string") else -1):
            case "string", number, text:
                strings[number] = text
            case "mark", _, _, message:
                ranges = scenarios[strings[message]] = []
                stacks.clear()
            case "push", thread, domain, message:
                stack = stacks[thread, domain]
                ranges.append(Range(thread, strings[domain], len(stack), strings[message]))
                stack.append(ranges[-1])
            case "pop", thread, domain:
                stacks[thread, domain].pop().closed = True
    return scenarios
