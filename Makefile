PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
BIN = $(VENV)/bin
export TPU_SKIP_MDS_QUERY = 1

.PHONY: demo test benchmark device

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 $(TESTS)

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks

device: $(VENV)/installed
	$(BIN)/python -m benchmarks.device

$(VENV)/installed: pyproject.toml constraints.txt setup.py $(wildcard jkv/backends/cpu/native/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
