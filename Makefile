PYTHON ?= python3
BIN := .venv/bin

export NNCF_CI := 1
export NNCF_EXTENSION_LOAD_TIMEOUT := 900

.PHONY: quick test lint programs test-main test-second-device test-nncf2 test-families test-random test-proofs test-pipelines test-toolkits test-oldest gpu demo

test: lint test-main test-second-device test-nncf2

# The tests of the core, which need few exports and no subprocess.
QUICK := package capture compare gptq geometry bad_input truth reports edit_grids write_back \
	steps regions recover placement

quick: lint
	$(call within,.venv) pytest -q -n 2 --dist loadfile $(QUICK:%=tests/test_%.py)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The page is tested in a browser, and files on an emulated processor. Where a program is missing
# and cannot be installed, its test is skipped.
install = apt-get update -qq && apt-get install -y -qq --no-install-recommends $(1)

programs:
	-command -v chromium || command -v google-chrome || { $(call install,chromium); }
	-command -v qemu-x86_64 || { $(call install,qemu-user); }

test-main: .venv/ready programs
	$(call within,.venv) pytest -q -n 2 --dist loadfile

test-second-device: .venv/ready
	$(call within,.venv) pytest -q -n 2 --dist loadfile --second-device

test-families: .venv/ready
	$(call within,.venv) pytest -q -n 2 tests/test_families.py --all-families

test-random: .venv/ready
	$(call within,.venv) pytest -q tests/test_random_graphs.py --graphs 10000

test-proofs: .venv/ready
	$(call within,.venv) pytest -q -s tests/test_random_proofs.py --proofs 200

test-pipelines: .venv/ready
	$(call within,.venv) pytest -q -s tests/test_random_pipelines.py --pipelines 150

test-nncf2: .venv-nncf2/ready
	$(call within,.venv-nncf2) pytest -q tests/nncf2

test-toolkits: .venv-toolkits/ready
	$(call within,.venv-toolkits) pytest -q tests/toolkits

test-oldest: .venv-oldest/ready
	$(call within,.venv-oldest) pytest -q -n 2 --dist loadfile

gpu: .venv/ready
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "make gpu needs a GPU, and torch sees none.")'
	$(call within,.venv) pytest -q -k cuda
	$(call within,.venv) benchmarks --device cuda

demo: .venv/ready
	$(call within,.venv) examples.demo

# Runs a module in an environment. NNCF builds a C++ extension, which needs a folder per version.
within = PATH="$(CURDIR)/$(1)/bin:$$PATH" TORCH_EXTENSIONS_DIR="$(CURDIR)/$(1)/extensions" $(1)/bin/python -m

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# Each side environment lays a few packages over the main one, so torch is not installed again.
PACKAGES_nncf2 := nncf==2.15.0
PACKAGES_toolkits := brevitas aimet-torch nvidia-modelopt
PACKAGES_oldest := torch==2.11.0 torchvision==0.26.0 torchao==0.17.0
SITE := import sysconfig; print(sysconfig.get_path("purelib"))

.venv-%/ready: .venv/ready
	$(BIN)/python -m venv .venv-$*
	$(BIN)/python -c '$(SITE)' > "$$(.venv-$*/bin/python -c '$(SITE)')/main.pth"
	.venv-$*/bin/pip install -q $(PACKAGES_$*)
	touch $@
