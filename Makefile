# Each target sets up what it needs in .venv, from the versions in constraints.txt.

MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
# Options for the target's program, as in: make serve ARGS="--port 9000"
ARGS ?=
# Where `make wheel` puts the wheel.
DIST ?= dist

VENV := .venv
BIN := $(VENV)/bin
EXTRAS := deepseek,fleet,s3,torch,test,lint,bench
BUILD_TOOLS := scikit-build-core nanobind cmake ninja
# Folders are listed too, so that a deleted file counts as a change.
CORE := CMakeLists.txt $(shell find csrc)
PIP := PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pip install --quiet \
	--disable-pip-version-check --constraint constraints.txt
# Most tests keep one core busy, so two processes each take whole files.
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
# From conda-forge, each in a folder of its name.
SERVICES := compose seaweedfs valkey
compose := docker-compose=5.5
seaweedfs := seaweedfs=4.18
valkey := valkey-server=9.1
CLIENTS := @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358

WHEEL_TOOLS := build auditwheel==6.8.2 patchelf==0.19.3.0

define check-toolchain
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "Rorqual needs Python 3.11 or newer. Name one: make PYTHON=python3.12 ..." >&2; exit 1; }
	@echo '#include <span>' | $(CXX) -std=c++20 -x c++ -fsyntax-only - 2>/dev/null || { \
		echo "Rorqual needs a C++20 compiler. Install g++ or clang++, or name one: make CXX=..." >&2; \
		exit 1; }
	@$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' \
		2>/dev/null || { echo "Rorqual needs Python's headers and venv module" \
		"(on Debian: python3-dev and python3-venv)." >&2; exit 1; }
endef

.PHONY: serve check test test-gpu lint bench install wheel pins

serve: $(VENV)/.base
	@exec $(BIN)/rorqual serve "$(MODEL)" $(ARGS)

# The quick loop. It sees no downloaded model, and ends by naming the tests that may need marking.
check: lint
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=build/no-models \
		$(PYTEST) -m "not slow" --durations=10 --durations-min=0.5 $(ARGS)

test: install $(SERVICES:%=$(VENV)/%) $(VENV)/clients
	$(PYTEST) $(ARGS)

# On an NVIDIA GPU. The other tests interpret Triton's kernels, which a process cannot undo.
test-gpu: install
	TRITON_INTERPRET=0 $(BIN)/python -m pytest -n auto --maxprocesses 12 tests/gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	find csrc benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.hpp' \
		| xargs $(BIN)/clang-format --dry-run -Werror

bench: install
	@$(BIN)/python -m benchmarks $(ARGS)

install: $(VENV)/.base $(VENV)/.extras

# A wheel for $(PYTHON), built from the sdist alone. auditwheel reads which symbols it needs from
# the system's libraries, and tags it with the oldest Linux that has them all.
wheel:
	$(check-toolchain)
	@set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
		$(PYTHON) -m venv "$$work"; PATH="$$work/bin:$$PATH"; \
		pip install --quiet --disable-pip-version-check --constraint constraints.txt $(WHEEL_TOOLS); \
		python -m build --outdir "$$work/dist" --dependency-constraints-txt constraints.txt .; \
		auditwheel repair --wheel-dir "$(DIST)" "$$work"/dist/*.whl

# Pins whatever the project now needs. Delete a pin first to let that package move on, and
# then raise its floor in pyproject.toml.
pins:
	rm -rf build/pins && $(PYTHON) -m venv build/pins
	build/pins/bin/pip install --quiet --constraint constraints.txt $(BUILD_TOOLS) '.[$(EXTRAS)]'
	{ grep '^#' constraints.txt; build/pins/bin/pip freeze --exclude rorqual | sed 's/+.*//'; } \
		> build/pins/constraints.txt
	mv build/pins/constraints.txt constraints.txt && rm -rf build/pins

$(VENV)/.tools: constraints.txt
	$(check-toolchain)
	@echo "Setting up $(VENV)" >&2
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(PIP) $(BUILD_TOOLS)
	@touch $@

$(VENV)/.base: $(VENV)/.tools pyproject.toml $(CORE)
	@echo "Installing Rorqual and building its C++ core" >&2
	@$(PIP) --no-build-isolation --editable .
	@touch $@

$(VENV)/.extras: $(VENV)/.tools pyproject.toml | $(VENV)/.base
	@echo "Installing the tools for tests, checks and benchmarks" >&2
	@$(PIP) --no-build-isolation --editable '.[$(EXTRAS)]'
	@touch $@

# Without these their tests skip, except in CI.
$(SERVICES:%=$(VENV)/%): | $(VENV)/.tools
	@micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --override-channels \
		--channel conda-forge $($(@F)) || { rm -rf $@; \
		echo "Could not install $(@F), which needs micromamba on the PATH." >&2; }

# The real agents for tests/clients. Without them those tests skip, except in CI.
$(VENV)/clients: | $(VENV)/.tools
	@mkdir -p $@ && npm install --prefix $@ --silent --no-save --no-package-lock --no-audit \
		--no-fund --no-update-notifier --ignore-scripts $(CLIENTS) || { rm -rf $@; \
		echo "Could not install Codex and Claude Code, which need npm on the PATH." >&2; }
