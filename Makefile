PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts -c constraints.txt

.PHONY: demo test test-gpu test-sanitized lint bench

demo: .venv/.has-demo
	@$(BIN)/kvguard demo $(ARGS)

test: .venv/.has-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

# Installs and builds nothing: $(PYTHON) must have torch, triton and pytest.
test-gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('test-gpu: torch sees no GPU')"
	$(PYTHON) -m pytest tests/backends $(ARGS)
	$(PYTHON) -c "from kvguard.bench import main; main('cuda')"

# -S leaves the editable install out, so that the sanitized build is the one imported.
# Python leaks at exit by design.
test-sanitized: .venv/.has-dev
	rm -rf build/sanitized
	$(PIP) --no-deps --target build/sanitized -Ccmake.define.KVGUARD_SANITIZE=ON -Cinstall.strip=false .
	cp -r tests build/sanitized
	cd build/sanitized && \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$$(realpath ../../.venv/lib/python*/site-packages)" \
		../../$(BIN)/python -S -m pytest --capture=sys \
		tests/backends tests/agents tests/test_pool.py -k "not triton" $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.has-bench
	@$(BIN)/kvguard bench $(ARGS)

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
