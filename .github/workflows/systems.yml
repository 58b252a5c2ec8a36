# The part of the suite that needs no compiler, browser or download, on the other systems.
name: systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install torch==2.13.0
      - run: python -m pip install ".[onnxruntime,transformers,testing]" psutil
      - run: >
          python -m pytest -q
          tests/test_other_systems.py tests/test_cache.py tests/weights/test_weights.py
          tests/serving/test_files.py tests/released
          tests/testing/test_conformance.py::TestOpenVINO
          tests/testing/test_conformance.py::TestOnnxRuntime
