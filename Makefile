# Each target sets up what it needs in $(VENV).
VENV ?= .venv
TORCH ?= 2.13.0
TESTED_TORCH = 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0
PYTHON = $(VENV)/bin/python
READY = $(VENV)/ready
# One test process a core, so each keeps to one thread.
PYTEST = OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: setup demo test lint bench bench-encode bench-drift bench-integers bench-irregular bench-generation bench-chat bench-requests bench-waiting bench-padding hunt oracle sweep model-sweep model-sweep-deep real-models bench-depth test-slow test-install test-versions test-cudnn gpu-kit wheels

setup: $(READY)

# torch goes first and pinned, so that no other package chooses its version.
$(READY): pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q torch==$(TORCH)
	$(PYTHON) -m pip install -q -e '.[dev]'
	touch $@

demo: $(READY)
	$(PYTHON) examples/demo.py

test: $(READY)
	$(PYTHON) -m compileall -q fxsplit_backend  # For the many tests that start a process.
	$(PYTEST)

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports --no-cache

bench: $(READY)
	$(PYTHON) -m benchmarks.compare

hunt: $(READY)
	$(PYTHON) -m tests.hunt openvino --start $$(date +%s)000 --count 3000 --jobs 2
	$(PYTHON) -m tests.hunt onnxruntime --start $$(date +%s)000 --count 1000 --jobs 2

oracle: $(READY)
	$(PYTHON) -m tests.frontend.guards.oracle --start $$(date +%s)000 --models 50

sweep: $(READY)
	$(PYTHON) -m fxsplit_backend.testing.sweep openvino onnxruntime \
		--summary fxsplit_backend/ir/verified_ops.json
	$(PYTHON) -m benchmarks.operator_table > docs/reference/operators.md

model-sweep: $(READY)
	$(PYTHON) -m benchmarks.model_sweep --page docs/reference/models.md

# ARGS may choose some with `--only NAME...`, or resume with `--results FILE`.
model-sweep-deep: $(READY)
	$(PYTHON) -m benchmarks.model_sweep --deep $(ARGS)

real-models: $(READY)
	$(PYTHON) -m benchmarks.real_models $(ARGS)

bench-depth: $(READY)
	$(PYTHON) -m benchmarks.depth $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow

test-install: $(READY)
	$(PYTHON) -m pytest -q -m slow tests/test_install.py

test-versions:
	set -e; for version in $(TESTED_TORCH); do \
		$(MAKE) test VENV=.venv-$$version TORCH=$$version; \
	done

build/cudnn: | $(READY)
	$(PYTHON) -m pip install -q --no-deps --target $@ \
		nvidia-cudnn-frontend==1.23.0 nvidia-cudnn-cu13==9.19.0.56

test-cudnn: build/cudnn
	PYTHONPATH=build/cudnn LD_LIBRARY_PATH=build/cudnn/nvidia/cudnn/lib \
		$(PYTHON) -m pytest -q tests/targets/cudnn/test_frontend.py

# sentence-transformers' own back ends need optimum, which needs an older transformers.
build/optimum: | $(READY)
	$(PYTHON) -m pip install -q --no-deps --target $@ optimum==2.1.0 optimum-intel==1.27.0 \
		optimum-onnx==0.1.0 transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2 \
		sentence-transformers==5.2.0

# ARGS may ask for `--sentences`.
bench-encode: build/optimum
	$(PYTHON) -m benchmarks.encode build/optimum $(ARGS)

build/integers: | $(READY)
	$(PYTHON) -m pip install -q --no-deps --target $@ \
		nncf scikit-image imageio lazy-loader pydot pyparsing tabulate tifffile

bench-drift: build/integers
	PYTHONPATH=build/integers $(PYTHON) -m benchmarks.drift

bench-integers: build/integers
	PYTHONPATH=build/integers $(PYTHON) -m benchmarks.integers

# ARGS may choose `--models NAME...`, or `--int8`.
bench-padding: build/integers
	PYTHONPATH=build/integers $(PYTHON) -m benchmarks.padding $(ARGS)

bench-irregular: $(READY)
	$(PYTHON) -m benchmarks.irregular

build/gguf: | $(READY)
	$(PYTHON) -m pip install -q --no-deps --target $@ gguf

bench-generation: build/optimum build/integers build/gguf
	PYTHONPATH=build/gguf $(PYTHON) -m benchmarks.generation build/optimum build/integers

bench-chat: $(READY)
	$(PYTHON) -m benchmarks.chat

# ARGS may choose `--cases NAME...`, keep the built files in `--folder DIR`, or name a `--checkout DIR`.
bench-requests: $(READY)
	$(PYTHON) -m benchmarks.waits $(ARGS)

# ARGS may choose `--cases NAME...` and `--ways NAME...`, or name an `--other` checkout.
bench-waiting: build/optimum
	$(PYTHON) -m benchmarks.waiting --optimum build/optimum $(ARGS)

# GPU_PYTHON is the Python version of the machine with the GPU.
GPU_PYTHON ?= 3.12
gpu-kit: $(READY)
	rm -rf build/gpu-kit
	$(PYTHON) -m pip install -q --no-deps --no-compile --python-version $(GPU_PYTHON) \
		--target build/gpu-kit . nvtx graphviz platformdirs xxhash nvidia-cudnn-frontend==1.23.0

# Fails if a dependency has no wheel for one of these. pip would read the markers as for this system.
PLATFORMS = aarch64-apple-darwin x86_64-pc-windows-msvc aarch64-manylinux_2_35 x86_64-manylinux_2_28
build/uv: | $(READY)
	$(PYTHON) -m pip install -q --target $@ uv

wheels: build/uv
	set -e; for platform in $(PLATFORMS); do for python in 3.11 3.12 3.13; do \
		echo "$$platform, Python $$python"; \
		MACOSX_DEPLOYMENT_TARGET=14.0 build/uv/bin/uv pip compile pyproject.toml -q --native-tls \
			--extra onnxruntime --extra transformers --extra testing --only-binary :all: \
			--python-platform $$platform --python-version $$python >/dev/null; \
	done; done
