PYTHON ?= python3
VLLM ?= 0.36
# vLLM 0.31 and 0.32 install the first, and 0.35 and 0.36 the second. SGLang 1.0 has the one of `make test`.
TRITON ?= 3.7.1 3.8.0
PARSERS ?= seal event notice layout evidence
TRANSFERS ?= 100000
REQUESTS ?= 20000
PROBES ?= 15
# More than two cores need, because many tests wait for a server.
WORKERS ?= 3
SGLANG_WORKERS ?= 2
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts -c constraints.txt

.PHONY: wheel test-wheel docs demo test test-gpu test-dumps test-triton test-hooks check-engines test-sanitized test-arm lint fuzz campaign campaign-engines campaign-schedulers campaign-probe campaign-healthy campaign-audit campaign-suspects bench bench-host bench-dumps bench-audit bench-sidecar bench-collector demo-vllm test-vllm bench-vllm vllm demo-sglang test-sglang bench-sglang sglang test-deploy dashboards

demo: $(VENV)/.has-demo
	@$(BIN)/kvguard demo $(ARGS)

# The tag is given here, since in pyproject.toml it would stop the collector's install without CMake.
# auditwheel checks the wheel, adds libgomp to it, and names the oldest glibc on which it runs.
wheel: | $(BIN)/pip
	@$(PIP) auditwheel patchelf
	rm -rf build/wheel dist
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps -Cwheel.py-api=cp310 \
		--wheel-dir build/wheel .
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test-wheel: wheel vllm sglang
	$(BIN)/python -m pytest tests/wheel $(ARGS)

docs: $(VENV)/.has-dev
	$(BIN)/python -m tools.reference

test: $(VENV)/.has-dev $(VENV)/.has-mlx
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal $(ARGS)

# Installs and builds nothing: $(PYTHON) must have triton, pytest, and kvguard with its requirements but NIXL.
test-gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('test-gpu: torch sees no GPU')"
	$(PYTHON) -m pytest tests/backends tests/engine tests/integrations --ignore tests/backends/test_compile.py $(ARGS)
	$(PYTHON) -m benchmarks.overlapped_steps
	$(PYTHON) -c "from kvguard.bench import main; main('cuda')"

test-triton: $(VENV)/.has-dev
	set -e; for version in $(TRITON); do \
		[ -d build/triton-$$version ] || $(BIN)/pip install --quiet --target build/triton-$$version triton==$$version; \
		PYTHONPATH=build/triton-$$version $(BIN)/python -m pytest tests/backends/test_compile.py \
			--numprocesses 2 $(ARGS); done

test-dumps: $(VENV)/.has-dev $(VENV)/.has-mlx build/llama/bin/llama-server
	PATH="$$PATH:$(CURDIR)/build/llama/bin" $(BIN)/python -m pytest tests/dumps $(ARGS)

# -S leaves the editable install out, so that the sanitized build is the one imported.
# Python leaks at exit by design.
test-sanitized: $(VENV)/.has-dev
	rm -rf build/sanitized
	$(PIP) --no-deps --target build/sanitized -Ccmake.define.KVGUARD_SANITIZE=ON -Cinstall.strip=false .
	cp -r tests pyproject.toml build/sanitized
	cd build/sanitized && \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 PYTHONPATH="$$(realpath ../../$(VENV)/lib/python*/site-packages)" \
		../../$(BIN)/python -S -m pytest --capture=sys \
		tests/backends tests/agents tests/test_pool.py --ignore tests/backends/test_compile.py \
		-k "not triton and not plain-torch" $(ARGS)

# The engine-side ops are left out: the driver serves only the two passes.
test-arm: $(VENV)/.has-dev build/arm/driver
	ARM_DRIVER="qemu-aarch64 build/arm/driver" $(BIN)/python -m pytest -k neon \
		$(addprefix tests/backends/test_,agreement.py bit_patterns.py digest.py formats.py) $(ARGS)

build/arm/driver: tests/arm/driver.cpp $(wildcard csrc/* csrc/*/*)
	@command -v aarch64-linux-gnu-g++ >/dev/null && command -v qemu-aarch64 >/dev/null || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		g++-aarch64-linux-gnu qemu-user >/dev/null; }
	mkdir -p $(@D)
	aarch64-linux-gnu-g++ -std=c++17 -O3 -Wall -Wextra -Wno-psabi -fopenmp-simd -static -pthread -Icsrc -o $@ $< \
		$(filter-out csrc/module.cpp csrc/isa_avx%,$(wildcard csrc/*.cpp))

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	@$(BIN)/kvguard bench $(ARGS)

bench-host: vllm sglang
	@OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.host.bench
	@set -e; for model in "Llama 70B" DeepSeek; do .venv-vllm/bin/python -m benchmarks.host.vllm_steps "$$model"; done
	@.venv-sglang/bin/python -m benchmarks.host.sglang_steps

bench-dumps: $(VENV)/.has-dev
	@$(BIN)/python -m benchmarks.dumps

bench-audit: $(VENV)/.has-dev
	@OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.audit

bench-sidecar: vllm
	@$(BIN)/python -m benchmarks.sidecar
	@.venv-vllm/bin/python -m benchmarks.host.sidecar_steps

bench-collector: $(VENV)/.has-dev
	@$(BIN)/python -m benchmarks.collector $(ARGS)

fuzz: $(VENV)/.has-dev
	@$(PIP) atheris
	set -e; for parser in $(PARSERS); do $(BIN)/python -m tools.fuzz $$parser $(ARGS); done

campaign: $(VENV)/.has-dev
	@OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.campaigns.transfers $(TRANSFERS)

campaign-schedulers: vllm sglang
	@.venv-vllm/bin/python -m benchmarks.campaigns.vllm_scheduler 100000
	@.venv-sglang/bin/python -m benchmarks.campaigns.sglang_scheduler 100000

campaign-engines: vllm sglang
	.venv-vllm/bin/python -m pytest tests/vllm/test_engine_bugs.py tests/vllm/test_media.py $(ARGS)
	.venv-sglang/bin/python -m pytest tests/sglang/test_defaults.py tests/sglang/test_states.py -k planted_bug $(ARGS)

campaign-probe: vllm sglang build/llama/bin/llama-server
	PROBES=$(PROBES) PATH="$$PATH:$(CURDIR)/build/llama/bin" $(BIN)/python -m pytest tests/client -m long $(ARGS)
	PROBES=$(PROBES) .venv-vllm/bin/python -m pytest tests/vllm/test_probe.py $(ARGS)
	PROBES=$(PROBES) .venv-sglang/bin/python -m pytest tests/sglang/test_client.py -k the_probe $(ARGS)
	$(BIN)/python -m benchmarks.campaigns.probe_weights

build/llama/bin/llama-server:
	micromamba create --quiet --yes --prefix "$(CURDIR)/build/llama" --channel conda-forge "llama.cpp=*=cpu*"

campaign-healthy: $(VENV)/.has-dev
	@OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.campaigns.healthy $(REQUESTS)

campaign-audit: $(VENV)/.has-dev
	@OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.campaigns.audit.campaign $(ARGS)

campaign-suspects: $(VENV)/.has-dev
	@$(BIN)/python -m benchmarks.campaigns.suspects $(ARGS)

test-deploy: $(VENV)/.has-dev $(VENV)/.has-deploy $(VENV)/.has-libraries .tools/bin/helm .tools/grafana/dashboard.schema.json
	@command -v promtool >/dev/null && command -v prometheus-alertmanager >/dev/null || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		prometheus prometheus-alertmanager >/dev/null; }
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/python -m pytest tests/deploy $(ARGS)

dashboards: $(VENV)/.has-deploy
	$(BIN)/python -m dashboards.generate

.tools/bin/helm:
	@command -v micromamba >/dev/null || { echo "test-deploy: install micromamba first" >&2; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools" --channel conda-forge \
		kubernetes-helm kustomize kubernetes-server kubernetes-client etcd docker-compose

# Grafana publishes its schema as TypeScript.
.tools/grafana/dashboard.schema.json: | .tools/bin/helm
	npm install --silent --no-save --prefix $(@D) @grafana/schema@13.2.3 ts-json-schema-generator@2.4.0
	cd $(@D) && node_modules/.bin/ts-json-schema-generator --type Dashboard --no-type-check --additional-properties \
		--path node_modules/@grafana/schema/dist/types/raw/dashboard/x/types.gen.d.ts --out $(@F)

vllm: .venv-vllm/.installed

demo-vllm: vllm
	@.venv-vllm/bin/python -m tools.demos.in_vllm $(ARGS)

test-vllm: vllm
	set -e; for version in $(VLLM); do .venv-vllm/bin/python -m pytest tests/vllm --vllm $$version \
		--numprocesses $(WORKERS) --dist loadfile $(ARGS); done

bench-vllm: vllm
	@.venv-vllm/bin/python -m benchmarks.in_vllm $(ARGS)

sglang: .venv-sglang/.installed

demo-sglang: sglang
	@.venv-sglang/bin/python -m tools.demos.in_sglang $(ARGS)

test-sglang: sglang
	.venv-sglang/bin/python -m pytest tests/sglang --numprocesses $(SGLANG_WORKERS) --dist loadfile $(ARGS)

bench-sglang: sglang
	@.venv-sglang/bin/python -m benchmarks.in_sglang $(ARGS)

test-hooks: vllm sglang
	set -e; for engine in vllm sglang; do .venv-$$engine/bin/python -m pytest tests/$$engine/test_hook_table.py \
		-m every_row --numprocesses $(WORKERS) $(ARGS); done

check-engines: $(VENV)/.has-dev $(VENV)/.has-libraries
	@status=0; for engine in vllm sglang; do \
		$(call new_environment,.venv-newest-$$engine) && \
		.venv-newest-$$engine/bin/python -m tests.$$engine.install newest >&2 && \
		.venv-newest-$$engine/bin/python -m tools.check_engine $$engine || status=1; done; exit $$status

# An engine pins much, so each has an environment of its own. That takes kvguard, and all that it can, from $(VENV).
new_environment = $(PYTHON) -m venv --clear --without-pip $(1) && \
	echo "import site; site.addsitedir('$$(realpath $(VENV)/lib/python*/site-packages)')" \
		> "$$(realpath $(1)/lib/python*/site-packages)/kvguard.pth"

.venv-%/.installed: tests/%/install.py $(VENV)/.has-dev $(VENV)/.has-libraries
	@echo "Installing $* ..." >&2
	@$(call new_environment,.venv-$*)
	@.venv-$*/bin/python -m tests.$*.install >&2
	@touch $@

# For a test of its prompt cache, which needs none of its other requirements.
$(VENV)/.has-mlx: | $(BIN)/pip
	@$(PIP) --no-deps mlx mlx-cpu mlx-lm || echo "The tests of mlx-lm's cache will be skipped." >&2
	@touch $@

$(VENV)/.has-libraries: | $(BIN)/pip
	@[ $$(/sbin/ldconfig -p | grep -cE 'lib(ibverbs.so.1|curl.so.4|numa.so.1) ') -ge 3 ] || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends libibverbs1 libcurl4 libnuma1 >/dev/null; } || \
		echo "The tests of Mooncake need libibverbs, libcurl and libnuma: install them." >&2
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml CMakeLists.txt $(wildcard csrc/* csrc/*/*) | $(BIN)/pip
	@echo "Building kvguard into $(VENV) ..." >&2
	@$(PIP) --no-deps --editable . >&2
	@touch $@

# nixl asks for its CUDA 12 and its CUDA 13 build, 250 MB each, and either runs without a GPU.
# So everything else goes in first, and then the one build that suits torch.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/.built
	@echo "Installing the requirements and the $* extra ..." >&2
	@$(BIN)/python -c "from importlib.metadata import requires; \
		print(*(r.split(';')[0] for r in requires('kvguard') \
		if not r.startswith('nixl') and ('extra' not in r or '$*' in r.split(';')[1])), sep='\n')" > $@.txt
	@$(PIP) -r $@.txt >&2
	@$(PIP) --no-deps nixl \
		nixl-cu$$($(BIN)/python -c "import torch; print((torch.version.cuda or '12').split('.')[0])") >&2
	@mv $@.txt $@
	@touch $@
