PYTHON ?= python3
BIN := .venv/bin
# LeRobot pins an older torch, so the tests get its drivers alone. tests/lerobot_drivers.py loads them.
LEROBOT := lerobot draccus deepdiff orderly-set pyserial feetech-servo-sdk mergedeep toml typing-inspect pyyaml-include

.PHONY: run test test-quick test-gpu lint docs

run: .venv/installed
	$(BIN)/python -m alf_async.train --conf xqc_pendulum --conf_param create_environment.safe_action=0 \
		--conf_param TrainerConfig.unroll_step_interval=0.01 --conf_param TrainerConfig.num_env_steps=6000

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 3 --dist worksteal

test-quick: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow and not system"

# It takes the first Python that has the dependencies, and installs them only if neither has.
test-gpu:
	@for python in $(PYTHON) $(BIN)/python; do \
		if $$python -c "import pytest, alf_async.training.launch" 2>/dev/null; then exec $$python tests/gpu/run.py; fi; \
	done; \
	$(MAKE) .venv/installed && $(BIN)/python -m pip install -c constraints.txt pytest && $(BIN)/python tests/gpu/run.py

docs: .venv/installed
	$(BIN)/python docs/option_tables.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev,viz,sb3,ray,minari,onnx,fast,lerobot,vision,agents,ros2,watch]"
	$(BIN)/python -m pip install -c constraints.txt --no-deps --upgrade --target .venv/lerobot $(LEROBOT)
	rm -rf .venv/lerobot/tests .venv/lerobot/examples  # draccus ships these, and they would hide ours
	touch $@
