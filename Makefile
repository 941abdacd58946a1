PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint bench

demo: .venv/.has-demo
	$(BIN)/kvguard demo $(ARGS)

test: .venv/.has-demo .venv/.has-dev
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.has-demo .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.has-demo
	$(BIN)/kvguard bench $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.built: pyproject.toml CMakeLists.txt $(wildcard csrc/*) | $(BIN)/pip
	@echo "Building kvguard into .venv ..." >&2
	@$(PIP) --no-deps --editable . >&2
	@touch $@

# nixl asks for its CUDA 12 and its CUDA 13 build, 250 MB each, and either runs without a GPU.
# So everything else goes in first, and then the one build that suits torch.
.venv/.has-%: pyproject.toml constraints.txt | .venv/.built
	@echo "Installing the requirements and the $* extra ..." >&2
	@$(BIN)/python -c "from importlib.metadata import requires; \
		print(*(r.split(';')[0] for r in requires('kvguard') \
		if not r.startswith('nixl') and ('extra' not in r or '$*' in r.split(';')[1])), sep='\n')" > $@.txt
	@$(PIP) -r $@.txt numpy >&2
	@$(PIP) --no-deps nixl \
		nixl-cu$$($(BIN)/python -c "import torch; print((torch.version.cuda or '12').split('.')[0])") >&2
	@mv $@.txt $@
	@touch $@
