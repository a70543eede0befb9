# Every target sets up what it needs in .venv. PYTHON must be 3.11 to 3.13.
PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
# Modules are compiled when they are first imported, which shortens the set-up.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-torch lint docs test-oldest

demo: .venv/mujoco
	run=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/acktr train HalfCheetah-v5 --steps 5e5 --out $$run && $(BIN)/acktr eval $$run

test: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal

# With pip, so that an index of CPU builds in its configuration spares the download of CUDA.
test-torch: .venv/dev
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH) stable-baselines3
	$(BIN)/pytest -n 2 --dist worksteal tests/pytorch

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes the reference of the settings again, after one of them or a preset has changed.
docs: .venv/dev
	$(BIN)/python -m acktr.config.reference > docs/settings.md

# The tests, on the lowest version of each dependency that pyproject.toml allows.
test-oldest: .venv/uv
	$(BIN)/uv venv --clear --seed --python $(PYTHON) .venv-oldest
	$(BIN)/uv pip install --python .venv-oldest --compile-bytecode --resolution lowest-direct -e ".[all]" --group test
	.venv-oldest/bin/pytest -n 2 --dist worksteal

.venv/created:
	$(PYTHON) -m venv .venv
	touch $@

# uv installs in a fraction of pip's time, but does not read pip's configuration, so the demo keeps to pip.
.venv/uv: .venv/created
	$(BIN)/pip install --quiet "uv>=0.7"
	touch $@

.venv/mujoco: .venv/created pyproject.toml
	@echo "Installing TensorFlow and MuJoCo into .venv. This takes a few minutes, once."
	$(BIN)/pip install --quiet --no-compile -e ".[mujoco]"
	touch $@

.venv/dev: .venv/uv pyproject.toml
	@echo "Installing all extras and the test tools into .venv."
	$(BIN)/uv pip install --quiet --python .venv -e ".[all]" --group test --group lint
	touch $@
