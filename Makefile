# Every target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3
PIP = -m pip install --quiet --disable-pip-version-check
BIN = .venv/bin
# The tests need over a hundred packages, which uv installs several times as fast as pip.
UV = $(BIN)/uv pip install --quiet --python $(BIN)/python
# Idle threads of OpenBLAS and OpenMP spin by default, on the core that the other tests need.
PYTEST = OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: bench test test-oldest test-newest test-arm programs lint benchmarks gpu

# The paper's sweep of mixes, in about a minute. Pass options as in: make bench ARGS="--size 8192"
bench: .venv/.base
	$(BIN)/dask-gemm-mp bench $(ARGS)

test: .venv/.test
	$(PYTEST) --nbmake $(ARGS)

# The tests on the oldest Dask that we support, the one that dask-cuda pins, beside the real CuPy.
test-oldest: .venv/oldest/.installed
	PYTHONPATH="$(CURDIR)/.venv/oldest" $(PYTEST) $(ARGS)

# The tests that depend most on Dask's internals, on its newest release.
test-newest: ARGS = -m 'not slow' tests/runtime tests/matrix tests/product/test_cluster.py tests/product/test_pulling.py tests/product/test_failure.py tests/array/test_as_dask_array.py
test-newest: .venv/newest
	PYTHONPATH="$(CURDIR)/.venv/newest" $(PYTEST) $(ARGS)

# The tests marked `arm`, on an emulated A64FX, the CPU of Fugaku. This needs Debian 12 on x86-64.
# Imports are slow there, so only the files with that mark are collected, and few plugins are loaded.
test-arm: .venv/arm/.installed
	.venv/arm/root/usr/bin/python -m pytest -m 'arm and not gpu' -k 'not double' --assert=plain \
		--disable-plugin-autoload -p timeout -p no:cacheprovider --timeout=0 \
		$$(grep -rlw --include='test_*.py' 'mark\.arm' tests) $(ARGS)

# Random programs against NumPy. To see one again: make programs START=1234 COUNT=1
# On a 3×3 grid whose workers get killed: make programs COUNT=300 ARGS=--cluster=9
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

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python $(PIP) --constraint constraints.txt --editable ".[fast]"
	touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python $(PIP) --constraint constraints.txt uv
	$(UV) --constraint constraints.txt --editable ".[test,lint]"
	touch $@

.venv/arm/.installed: .ci/install-arm .venv/.test
	.ci/install-arm $(@D)
	touch $@

# These two folders hold only what differs from .venv, and go before it on the path.
# CuPy itself imports nvmath.
# Of CUDA's libraries only NVRTC comes along: the tests check our calls, and compile our kernels.
.venv/oldest/.installed: Makefile .venv/.test
	rm -rf $(@D)
	$(UV) --no-deps --target $(@D) \
		dask==2026.7.1 distributed==2026.7.1 ml_dtypes==0.7.0 \
		"cupy-cuda12x==14.3.*" "dask-cuda==26.10.*" cuda-pathfinder nvidia-cuda-nvrtc-cu12 \
		"cuda-bindings>=12.9,<13" cuda-core nvidia-ml-py "nvmath-python>=1.1,<2"
	touch $@

# Installed anew each time, as there may be a new release.
.PHONY: .venv/newest
.venv/newest: .venv/.test
	rm -rf $@
	$(UV) --no-deps --refresh --target $@ dask distributed
