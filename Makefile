BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --compile-bytecode --python .venv --constraints constraints.txt
CORNERSTONE := tests/exports/cornerstone
# Tests start many interpreters, so bytecode is cached whatever the environment says.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: install install-benchmarks demo test test-fast lint system-packages cornerstone constraints

install: .venv/.installed

install-benchmarks: .venv/.installed-benchmarks

demo: install
	$(BIN)/heedmap demo --overwrite

test: lint system-packages cornerstone
	$(PYTEST)

test-fast: .venv/.installed-dev
	$(PYTEST) -m "not slow and not browser and not gpu"

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

# Two browsers and a DICOM validator. Without root, Playwright's Chromium is used, and the tests
# that need the other two are skipped.
system-packages: .venv/.installed-dev
	@{ command -v chromium && command -v firefox-esr && command -v dciodvfy; } >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq \
			&& apt-get install -y -qq chromium firefox-esr dicom3tools; } \
		|| command -v chromium >/dev/null || $(BIN)/playwright install chromium

# OHIF's DICOM loaders. Without node or npm, the tests that need them are skipped.
cornerstone: $(and $(shell command -v node),$(shell command -v npm),$(CORNERSTONE)/node_modules/.installed)

# Pins the latest release of every dependency, for all platforms.
constraints: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-header --no-annotate --all-extras \
		--python-version $$(cat .python-version) --group benchmarks pyproject.toml -o constraints.txt

# Runs outside the checkout, where pyenv does not require the version in .python-version.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

$(CORNERSTONE)/node_modules/.installed: $(CORNERSTONE)/package.json $(CORNERSTONE)/package-lock.json
	cd $(CORNERSTONE) && npm ci --no-audit --no-fund --loglevel=error
	@touch $@

.venv/.created: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv
	@touch $@

.venv/.installed: pyproject.toml constraints.txt .venv/.created | $(UV)
	$(INSTALL) --editable .
	@touch $@

.venv/.installed-%: pyproject.toml constraints.txt .venv/.created | $(UV)
	$(INSTALL) --editable ".[finetune,ray,timm]" --group $*
	@touch $@
