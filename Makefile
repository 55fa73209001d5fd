PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: test lint opinfo demo bench bench-plans gpu-check

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

opinfo: $(READY)
	$(BIN)/python -m tests.engine.rules.opinfo

demo: $(READY)
	$(BIN)/python examples/demo.py

bench: $(READY)
	$(BIN)/python -m benchmarks.lengths minilm
	$(BIN)/python -m benchmarks.serving

bench-plans: $(READY)
	$(BIN)/python -m benchmarks.plans
	$(BIN)/python -m benchmarks.lengths

# Installs and downloads nothing, so that it runs on a GPU host with no network: it uses $(PYTHON) as it is.
gpu-check: export PYTHONPATH := engine:client:server:$(PYTHONPATH)
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no CUDA device'"
	timeout 200 $(PYTHON) -m pytest -q $$(grep -rl 'pytest.mark.cuda' tests --include='*.py') -m cuda
	timeout 150 $(PYTHON) -m benchmarks.plans --device cuda --no-compile; status=$$?; \
	timeout 120 $(PYTHON) -m benchmarks.lengths --device cuda --offline --texts 512 && exit $$status

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@
