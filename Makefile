PYTHON ?= python3
UV := .venv/bin/uv
TEST_BIN := .venv-test/bin
# TORCH_BACKEND=cpu selects PyTorch's small CPU build. Without --compile-bytecode, every import of
# PyTorch takes several times as long where PYTHONDONTWRITEBYTECODE is set.
INSTALL = $(UV) pip install --compile-bytecode -c constraints.txt -b constraints.txt \
	$(if $(TORCH_BACKEND),--torch-backend $(TORCH_BACKEND))
# Seconds. The Hub's client raises OverflowError on a very large value from the environment.
export HF_HUB_ETAG_TIMEOUT := 600

.PHONY: demo docs test test-wheel constraints

demo: .venv/.installed
	.venv/bin/crispseg predict examples/coffee.jpg --out runs/demo
	@echo "Open runs/demo/overlays/coffee.jpg to see the result."

# Builds the manual into site/. A broken link or an unknown API name is an error.
docs: .venv-test/.installed
	$(TEST_BIN)/zensical build --strict --clean

# Two workers of one thread each: the tests' networks are too small to parallelize.
test: .venv-test/.installed docs
	$(TEST_BIN)/ruff check .
	$(TEST_BIN)/ruff format --check .
	$(TEST_BIN)/mypy
	OMP_NUM_THREADS=1 $(TEST_BIN)/pytest -q -n 2 --dist loadgroup

# Installs the wheel on Python 3.15 outside the checkout, and predicts there.
test-wheel: | $(UV)
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	$(UV) build --wheel -b constraints.txt --out-dir "$$directory"; \
	$(UV) venv --python 3.15 "$$directory/venv"; \
	$(INSTALL) --no-compile-bytecode --python "$$directory/venv" "$$directory"/*.whl; \
	cp examples/coffee.jpg "$$directory"; \
	cd "$$directory"; \
	CRISPSEG_CACHE=cache venv/bin/crispseg predict coffee.jpg --format csv --out results; \
	grep -w cup results/objects.csv

# Pins the latest release of every dependency, for every platform.
constraints: | $(UV)
	$(UV) pip compile -q pyproject.toml --all-extras --universal --upgrade \
		--no-header --no-annotate -o constraints.txt

$(UV):
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -c constraints.txt uv

.venv/.installed: pyproject.toml constraints.txt | $(UV)
	$(INSTALL) --python .venv -e .
	touch $@

# onnxruntime has no build for Python 3.15, so uv finds or downloads the one in .python-version.
.venv-test/.installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --clear .venv-test
	$(INSTALL) --python .venv-test -e ".[dev]"
	touch $@
