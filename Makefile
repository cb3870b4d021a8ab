ENV ?= .env
BIN := $(ENV)/bin
VERSION := $(shell cat .python-version)
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode \
	--python $(BIN)/python --editable ".[peers,dev,docs]"
# One thread a process: the tests are many and small, so whole files run side by side.
# numba would otherwise raise the number for torch too, where pip has them share OpenMP.
# tests/conftest.py orders the files.
PYTEST := PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 \
	$(BIN)/python -m pytest -n auto --dist loadfile --no-loadscope-reorder
# Otherwise every kernel and test process would compile mnnlab again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: env demo lab test quick-test lint docs wheel-check

env: $(ENV)/.ready

# Without conda, uv finds that Python or downloads it, whichever version python3 is.
$(BIN)/python:
ifeq ($(CONDA),)
	uv=$$(mktemp -d) && trap 'rm -rf "$$uv"' EXIT && python3 -m venv "$$uv" \
		&& "$$uv/bin/python" -m pip install --quiet uv \
		&& "$$uv/bin/uv" run --no-project --python $(VERSION) python -m venv $(ENV)
else
	$(CONDA) env create --yes --quiet --prefix $(abspath $(ENV)) --file environment.yml
endif

# uv takes the torch build that suits the machine from PyTorch's own index. Without a GPU, that saves
# 4 GB of CUDA libraries. If that index cannot be reached, it takes the default build.
$(ENV)/.ready: .python-version pyproject.toml | $(BIN)/python
	@$(BIN)/python --version | grep -qF "Python $(VERSION)." \
		|| { echo "$(ENV) does not have Python $(VERSION). Delete it, and run make again."; exit 1; }
	$(BIN)/python -m pip install --quiet --upgrade uv
	UV_HTTP_RETRIES=0 $(INSTALL) --torch-backend auto 2>/dev/null || $(INSTALL)
	touch $@

demo: env
	$(BIN)/mnnlab demo --out reports/demo

lab: env
	$(BIN)/python -m jupyterlab notebooks/1_quick_start.ipynb

test: env
	$(PYTEST) --nbval-lax --nbval-current-env tests templates notebooks/*.ipynb

quick-test: env
	$(PYTEST) -m "not slow" tests

docs: env
	$(BIN)/sphinx-build --quiet -W --keep-going -b html docs docs/_build

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: env
	.ci/check-wheel $(abspath $(BIN))/python
