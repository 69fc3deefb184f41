# Everything is installed inside the checkout: uv in .tools, the project in .venv.
UV := $(or $(shell uv --version >/dev/null 2>&1 && command -v uv),$(CURDIR)/.tools/bin/uv)

# pyenv's shim for an inactive version fails when run, so look behind the shims too.
PYTHON ?= $(or $(shell for p in python3 python3.12 python3.13 \
	$$(pyenv root 2>/dev/null)/versions/3.1[2-9]*/bin/python; do \
	$$p -c 'import sys; assert sys.version_info >= (3, 12); print(sys.executable)' 2>/dev/null \
	&& break; done),3.12)

.PHONY: install demo test test-lowest test-long lint site check-install benchmark pictures lock

install: $(UV)
	$(UV) sync --locked --quiet --inexact --compile-bytecode --python $(PYTHON)

demo: install
	.venv/bin/ppl-bandits simulate models/clicks.py --out results/clicks

test: install
	.venv/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-lowest: $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv-lowest
	$(UV) pip install --quiet --python .venv-lowest --resolution lowest-direct --compile-bytecode \
		--editable ".[dask,optuna,postgresql,serve,sklearn,funsor]"
	$(UV) pip install --quiet --python .venv-lowest --group test
	.venv-lowest/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder $(TESTS)

test-long: install
	.venv/bin/pytest -n 2 benchmarks

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

site: install
	.venv/bin/mkdocs build

check-install: install
	UV=$(UV) PYTHON=$(CURDIR)/.venv/bin/python bash .ci/check-install

benchmark: $(UV)
	$(UV) sync --locked --quiet --inexact --group benchmark --python $(PYTHON)
	.venv/bin/python -m benchmarks $(PARTS)

pictures: install
	.venv/bin/python -m benchmarks.pictures
	bash .ci/with-chromium .venv/bin/python -m benchmarks.server screenshot

lock: $(UV)
	$(UV) lock --python $(PYTHON)

$(CURDIR)/.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
