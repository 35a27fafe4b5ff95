# Each target sets up what it needs in .venv, and installs again when pyproject.toml changes.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench test-release test-versions test-dask-cuda test-slurm test-wine test-aarch64 test-gpu bench-gpu bench-cores

demo: .venv/installed
	$(BIN)/python examples/demo.py

# To save time, most tests compile kernels at LLVM's lowest level. With ARGS=--tuned, all use the level that users get.
test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# Before a release: what is committed is cloned and installed in new environments, and the examples of 0.2.0 are run.
test-release: .venv/installed-dev | $(BIN)/uv
	$(BIN)/python -m pytest tests/release/installing.py tests/release/earlier_examples.py $(ARGS)

# Before a release too, with micromamba: the oldest and the newest releases of other packages.
test-versions:
	.ci/versions $(ARGS)

# dask-cuda pins Dask, so it gets an environment of its own. That has no llvmlite or Numba, which it must not need.
test-dask-cuda: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-dask-cuda
	$(BIN)/uv pip install --quiet --python .venv-dask-cuda 'dask-cuda>=26.8' ml_dtypes prometheus_client pytest threadpoolctl wrapt
	.venv-dask-cuda/bin/python -m pytest tests/gpu/test_dask_cuda.py $(ARGS)

# As root, with Debian's slurmctld, slurmd, slurm-client, munge and iproute2. No service need run: the test starts its own
# daemons, which have no network and end with it. The shell stays, to reap them.
test-slurm: .venv/installed-dev
	unshare --net --pid --fork --kill-child --mount-proc sh -c '$(BIN)/python -m pytest tests/clusters/on_slurm.py $(ARGS); exit $$?'

# Windows's Python, with Debian's wine and wine64, and micromamba.
# ndfold is not installed there, so the processes that tests start find it by PYTHONPATH.
# With OpenBLAS's later kernels, NumPy's own matrix product crashes there.
WINE = OPENBLAS_CORETYPE=Sandybridge WINEPREFIX=$(CURDIR)/.venv-wine/prefix WINEDEBUG=-all \
	PYTHONPATH=Z:$(CURDIR) WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml=' wine
# The file that is left out needs SSH and SLURM.
ON_WINDOWS = tests/reductions tests/storage tests/cli tests/runtime/test_raw_reads.py tests/test_system.py \
	--ignore tests/cli/test_typed_values.py

test-wine: .venv-wine/installed
	$(WINE) .venv-wine/python.exe -m pytest -p on_windows -rfE $(or $(ARGS),$(ON_WINDOWS))

# Wine 8 cannot answer what Python asks through _wmi, nor load a later safetensors. Its clock is finer than
# Windows's, and Dask would wait for ever to read the same time five times.
.venv-wine/installed: pyproject.toml | $(BIN)/uv
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge --platform win-64 python=3.12
	rm $(@D)/DLLs/_wmi.pyd
	$(FOREIGN_WHEELS) --python-platform windows --target $(@D)/Lib/site-packages \
		--extra xarray --extra arrow --extra hdf5plugin --extra sparse --extra slurm --extra s3 safetensors==0.4.2
	echo 'import time; time.time = lambda *, fine=time.time: round(fine(), 3)' > $(@D)/Lib/site-packages/clock.pth
	$(WINE) winecfg -v win10
	touch $@

# AArch64's Python, with Debian's qemu-user-static, and micromamba.
ON_AARCH64 = tests/backends tests/runtime/test_raw_reads.py

test-aarch64: .venv-aarch64/installed
	qemu-aarch64-static -cpu neoverse-n1 -L .venv-aarch64/aarch64-conda-linux-gnu/sysroot .venv-aarch64/bin/python \
		-m pytest -rfE $(or $(ARGS),$(ON_AARCH64))

.venv-aarch64/installed: pyproject.toml | $(BIN)/uv
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge --platform linux-aarch64 \
		python=3.12 sysroot_linux-aarch64
	$(FOREIGN_WHEELS) --python-platform aarch64-manylinux_2_28 --target $(@D)/lib/python3.12/site-packages safetensors
	touch $@

FOREIGN_WHEELS = $(BIN)/uv pip install --quiet --python $(BIN)/python --python-version 3.12 --only-binary :all: \
	--requirements pyproject.toml pytest mpmath

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For a quick trial of one topic: make bench ARGS="reductions --scale 0.05"
bench: .venv/installed-dev
	$(BIN)/python -m pip install --disable-pip-version-check torch faiss-cpu scikit-learn
	$(BIN)/python -m benchmarks $(ARGS)

# These three install nothing, not even ndfold. GPU_PYTHON needs CuPy, NumPy, dask, distributed, ml_dtypes,
# threadpoolctl, wrapt and pytest. A test or a peer that needs another package is skipped if that is missing.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
IN_PARALLEL = $(shell $(GPU_PYTHON) -c 'import xdist' 2>/dev/null && echo --numprocesses auto --maxprocesses 12 --dist worksteal)

test-gpu:
	$(GPU_PYTHON) -m pytest --gpu -rfEs $(IN_PARALLEL) $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

bench-cores:
	$(GPU_PYTHON) -m benchmarks.cores $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check uv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check -e '.[dev]'
	touch $@ .venv/installed
