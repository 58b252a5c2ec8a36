"""Only a few files in `_torch/` change torch's state, and a page lists their changes."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

#: How the package would come to write torch's state.
WRITES = re.compile(
    r"set_rng_state|fork_rng|torch\.manual_seed|torch\.set_(?!grad)|mock\.patch|compile_lock"
    r"|ThreadPatch|reset_code|_push_mode|^\s*(torch|convert_frame|eval_frame|pgo)\.[\w.]+ = ",
    re.MULTILINE,
)


def test_no_other_file_of_the_library_changes_torchs_state():
    """The command line and the conformance suite run in processes of their own."""
    package = ROOT / "fxsplit_backend"
    files = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
    library = {
        name: path for name, path in files.items() if not name.startswith(("cli", "testing"))
    }
    writers = {name for name, path in library.items() if WRITES.search(path.read_text())}
    of_tracing = "dynamo_cache", "export", "fakes", "interpreter"
    of_tracing += "recording", "repeats", "shared_sizes", "sizes_from_one", "tracing"
    assert writers == {
        f"_torch/{name}.py"
        for name in (*of_tracing, "calls", "guards", "random", "thread_patch", "threads", "uses")
    }


def test_each_test_that_the_page_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/reference/process.md").read_text()))
    files = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("fxsplit_backend/testing/*.py")]
    defined = {name for path in files for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert len(named) > 20 and not named - defined
