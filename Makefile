# Every target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3
PIP = -m pip install --quiet --disable-pip-version-check
BIN = .venv/bin
PYTEST = $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: bench test test-oldest test-newest programs lint benchmarks gpu

# The paper's sweep of mixes, in about a minute. Pass options as in: make bench ARGS="--size 8192"
bench: .venv/.base
	$(BIN)/dask-gemm-mp bench $(ARGS)

test: .venv/.test
	$(PYTEST) --nbmake $(ARGS)

# The tests on the oldest Dask that we support, the one that dask-cuda pins, beside the real CuPy.
test-oldest: .venv/oldest/.installed
	PYTHONPATH="$(CURDIR)/.venv/oldest" $(PYTEST) $(ARGS)

# The tests that depend most on Dask's internals, on its newest release.
test-newest: ARGS = -m 'not slow' tests/runtime tests/matrix tests/product/test_cluster.py tests/product/test_failure.py tests/array/test_as_dask_array.py
test-newest: .venv/newest
	PYTHONPATH="$(CURDIR)/.venv/newest" $(PYTEST) $(ARGS)

# Random programs against NumPy. To see one again: make programs START=1234 COUNT=1
# On workers that get killed: make programs COUNT=300 ARGS=--cluster
START = 0
COUNT = 100000
programs: .venv/.test
	PYTHONPATH=tests $(BIN)/python -m support.programs_runner --start $(START) --count $(COUNT) $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every figure of docs/performance.md. Run nothing else meanwhile.
benchmarks: .venv/.test
	$(BIN)/python -m benchmarks $(ARGS)

# On a machine with an NVIDIA GPU. For CUDA 13: make gpu CUDA=cuda13
CUDA ?= cuda12
gpu:
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python $(PIP) --editable ".[test,$(CUDA)]"
	.venv-gpu/bin/python -c "import cupy; print(cupy.cuda.runtime.getDeviceCount(), 'GPUs')"
	.venv-gpu/bin/pytest -m gpu
	.venv-gpu/bin/python benchmarks/gpu.py $(ARGS)

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --constraint constraints.txt --editable .
	touch $@

.venv/.test: .venv/.base
	$(BIN)/python $(PIP) --constraint constraints.txt --editable ".[test,lint]"
	touch $@

# These two folders hold only what differs from .venv, and go before it on the path.
# Of CUDA's libraries only NVRTC comes along: the tests check our calls, and compile our kernels.
.venv/oldest/.installed: .venv/.test
	rm -rf $(@D)
	$(BIN)/python $(PIP) --no-deps --target $(@D) \
		dask==2026.7.1 distributed==2026.7.1 ml_dtypes==0.7.0 \
		"cupy-cuda12x==14.3.*" "dask-cuda==26.10.*" cuda-pathfinder nvidia-cuda-nvrtc-cu12 \
		"cuda-bindings>=12.9,<13" cuda-core nvidia-ml-py "nvmath-python>=1.1,<2"
	touch $@

# Installed anew each time, as there may be a new release.
.PHONY: .venv/newest
.venv/newest: .venv/.test
	rm -rf $@
	$(BIN)/python $(PIP) --no-deps --target $@ dask distributed
