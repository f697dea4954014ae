PYTHON ?= python3
# pyenv offers only what `.python-version` names, unless it is asked.
VERL_PYTHON ?= PYENV_VERSION=3.12 python3.12
BIN := .venv/bin
INSTALLED := .venv/.installed
VERL := .venv-verl

.PHONY: install demo test test-verl lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/polia demo

# The hub's client overflows on a timeout of over 24 days, which some mirrors' settings have.
test: $(INSTALLED)
	HF_HUB_ETAG_TIMEOUT=300 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

# verl needs an older Python than the trainers, caps transformers, and does not start beside TRL.
$(VERL)/.installed: tests/verl-requirements.txt pyproject.toml
	$(VERL_PYTHON) -m venv $(VERL)
	$(VERL)/bin/python -m pip install -r tests/verl-requirements.txt
	$(VERL)/bin/python -m pip install --no-deps -e .
	touch $@

test-verl: $(VERL)/.installed
	OMP_NUM_THREADS=1 $(VERL)/bin/python -m pytest tests/adapters/test_verl.py tests/adapters/test_verl_jobs.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED)
	$(BIN)/python -m pytest bench/
