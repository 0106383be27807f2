# Every target sets up what it needs in .venv. PYTHON names the interpreter that creates it: 3.11 or later.
IS_SUPPORTED := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
PYTHON ?= $(shell for x in python3 python3.14 python3.13 python3.12 python3.11; do $$x $(IS_SUPPORTED) && break; done; echo $$x)
BIN := .venv/bin
NEWEST := 3.14
NEWEST_BIN := .venv-newest/bin
WITH_OCLOC := PATH="$(CURDIR)/.venv/ocloc:$$PATH"

# Not empty if the first NVIDIA card is an H100 or an H200.
CARD := $(shell nvidia-smi -i 0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x 9.0)
CARD_PYTHON ?= python3

COVERING := tests/compiler tests/interop/test_host_arrays.py tests/runtime/test_processes.py \
  tests/tile/test_kernel_errors.py tests/tile/test_meaning.py tests/targets/xe/test_local_memory.py
IN_ORDER := tests/runtime/test_programs.py tests/linalg/test_recording.py tests/linalg/test_matmul_repeats.py
AVX2 := tests/linalg/test_large_activations.py tests/tile/test_meaning.py

.PHONY: run test test-card test-slow test-newest test-variants sweep conformance stress lint docs bench bench-model peers ocloc driver

ifeq ($(CARD),)
run: .venv/.base
	$(BIN)/xetile bench --shapes quick --dtypes f32 --peers dpnp
else
run: .venv-cuda/.base
	.venv-cuda/bin/xetile bench --device cuda --shapes quick --dtypes bf16
endif

test: .venv/.dev
	$(BIN)/python -m pytest -m "not slow" -n 2 --dist worksteal

test-slow: .venv/.dev ocloc driver
	$(WITH_OCLOC) $(BIN)/python -m pytest -m slow -n 2 --dist worksteal

# A covering set, the installs and Xe's loops, on the newest Python, numba and LLVM, and on Intel's oldest runtime.
test-newest: .venv-newest/.dev ocloc
	$(NEWEST_BIN)/python -m pytest -m "not slow" -n 2 --dist worksteal $(COVERING)
	$(WITH_OCLOC) $(NEWEST_BIN)/python -m pytest -n 2 --dist worksteal \
	  tests/test_install.py tests/targets/xe/test_loop_lengths.py

test-variants: .venv/.dev
	$(BIN)/python -m pytest -m "not slow" -n 2 --dist worksteal --in-order $(IN_ORDER)
	CL_CONFIG_CPU_TARGET_ARCH=core-avx2 $(BIN)/python -m pytest -m "not slow" -n 2 --dist worksteal $(AVX2)

# CARD_PYTHON needs the packages that docs/nvidia.md lists.
test-card:
	$(CARD_PYTHON) -m pytest --card -n auto --dist worksteal
	$(CARD_PYTHON) tests/card/sanitize.py

sweep: .venv/.dev ocloc driver
	$(WITH_OCLOC) $(BIN)/python -m pytest -m slow --sweep -n 2 --dist worksteal

conformance: .venv/.dev
	$(BIN)/python tests/conformance/dpnp_swap.py

stress: .venv/.dev
	XETILE_CASES=10000 $(BIN)/python -m pytest tests/stress/test_properties.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, in build/site. A broken link or anchor fails the build.
docs: .venv/.dev
	$(BIN)/mkdocs build

# SUITE names the groups of cases to run.
bench: peers
	mkdir -p build
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(if $(DEVICE),ONEAPI_DEVICE_SELECTOR=$(DEVICE)) \
	  $(BIN)/xetile bench --groups $(or $(SUITE),all) --json build/bench.json --plot build/bench.svg

# The README's plot, from the figures in docs/performance.md.
docs/headline.svg: docs/performance.md bench/headline.py | peers
	$(BIN)/python bench/headline.py

bench-model: peers
	$(BIN)/python bench/model.py

peers: .venv/.peers

# Without Intel's offline compiler its tests are skipped, unless XETILE_REQUIRE_OCLOC=1 forbids that.
ocloc: .venv/.base
	@test -e .venv/.ocloc || { tools/get-ocloc .venv/ocloc && touch .venv/.ocloc; } || { \
	  echo "Could not fetch ocloc: the tests that compile for Xe need one on PATH." >&2; \
	  test "$$XETILE_REQUIRE_OCLOC" != 1; }

# The same holds for Intel's GPU driver, which the tests run with no GPU.
driver: .venv/.base
	@tools/get-driver .venv/driver || { \
	  echo "Could not fetch Intel's GPU driver: the tests that launch through it are skipped." >&2; \
	  test "$$XETILE_REQUIRE_OCLOC" != 1; }

$(BIN)/pip:
	@$(PYTHON) $(IS_SUPPORTED) || { \
	  echo "xetile needs Python 3.11 or later. Install one, and run: make $(MAKECMDGOALS) PYTHON=/path/to/it" >&2; exit 1; }
	@$(PYTHON) -m venv .venv || { echo "Could not create .venv; on Debian or Ubuntu, install python3-venv." >&2; exit 1; }

.venv/.base: pyproject.toml $(wildcard startup/*.p*) | $(BIN)/pip
	@$(BIN)/python $(IS_SUPPORTED) || { echo ".venv holds no working Python: remove it and run make again." >&2; exit 1; }
	$(BIN)/python -m pip install -e .
	@touch $@

# conda-forge supplies that Python where the machine has none. The newest numba and its kin go in first, and the
# install of xetile fails if it would change one. The oldest PyTorch for XPU names the oldest runtime.
.venv-newest/.dev: pyproject.toml tests/xpu/torch-2.13.txt
	test -e $(NEWEST_BIN)/pip || python$(NEWEST) -m venv .venv-newest 2>/dev/null || \
	  micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-newest" --channel conda-forge python=$(NEWEST) pip
	$(NEWEST_BIN)/python -m pip install --no-compile --upgrade numba scipy scikit-learn
	$(NEWEST_BIN)/python -m pip list --format freeze | grep -E '^(llvmlite|numba|numpy|scikit-learn|scipy)==' >.venv-newest/kept.txt
	$(NEWEST_BIN)/python -m pip install --no-compile -r .venv-newest/kept.txt -r tests/xpu/torch-2.13.txt -e ".[cuda,test]"
	@touch $@

.venv-cuda/.base: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install -e ".[cuda]"
	@touch $@

.venv/.dev: .venv/.base
	$(BIN)/python -m pip install -e ".[dev]"
	@touch $@

# The tests and the figures use one PyTorch, since oneDNN's int8 product is reached through operators that may change.
.venv/.peers: .venv/.base
	$(BIN)/python -m pip install -e ".[models,peers,plot]" torch==2.13.0
	@touch $@
