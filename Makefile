PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PEERS := .venv-peers/.ready
COMPOSE ?= build/compose/bin/docker-compose
TORCH ?= 2.11.0
TORCH_VENV ?= .venv-torch-$(TORCH)
# Ray asks cloud metadata services as it starts, and binds a port to every interface.
LOOPBACK_ONLY := unshare -n sh -c 'ip link set lo up && exec "$$@"' sh

.PHONY: test lint opinfo demo bench bench-serve bench-jobs soak browser-test bench-plans bench-vmap gpu-check
.PHONY: test-torch install-check image-check ray-check nginx-check bench-ray

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

test-torch:
	$(PYTHON) -m venv $(TORCH_VENV)
	sed 's/^torch==.*/torch==$(TORCH)/' requirements-dev.txt > $(TORCH_VENV)/requirements.txt
	$(TORCH_VENV)/bin/pip install --quiet -r $(TORCH_VENV)/requirements.txt -e .
	$(TORCH_VENV)/bin/pytest -q -n 2 --dist loadfile $(TESTS)

install-check: $(READY)
	$(BIN)/pytest -q tests/deployment/install.py

# Needs root, on Debian or Ubuntu.
image-check: $(READY) build/base $(filter build/%,$(COMPOSE))
	command -v buildah || { apt-get update && apt-get install -y buildah; }
	COMPOSE='$(COMPOSE)' BASE_FOLDER=build/base $(BIN)/pytest -q tests/deployment/image.py

# Needs root, on Linux.
ray-check: $(READY)
	command -v ip || { apt-get update && apt-get install -y iproute2; }
	$(LOOPBACK_ONLY) $(BIN)/pytest -q tests/deployment/ray_cluster.py

nginx-check: $(READY)
	command -v nginx || { apt-get update && apt-get install -y nginx; }
	$(BIN)/pytest -q tests/deployment/replicas.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

opinfo: $(READY)
	$(BIN)/python -m tests.engine.rules.opinfo $(OPINFO)

demo: $(READY)
	$(BIN)/python examples/demo.py

bench: $(READY)
	$(BIN)/python -m benchmarks.lengths minilm
	$(BIN)/python -m benchmarks.serving --quick

bench-serve: $(PEERS)
	command -v wrk || { apt-get update && apt-get install -y wrk; }
	$(BIN)/python -m benchmarks.serving --chart docs/serving.svg

bench-jobs: $(PEERS)
	$(BIN)/python -m benchmarks.jobs

# Needs root, on Linux.
bench-ray: $(READY)
	$(LOOPBACK_ONLY) $(BIN)/python -m benchmarks.cluster

soak: $(READY)
	$(BIN)/python -m tests.server.soak

browser-test: $(READY)
	$(BIN)/pytest -q tests/server/browser.py

bench-vmap: $(READY)
	$(BIN)/python -m benchmarks.vmap

bench-plans: $(READY)
	$(BIN)/python -m benchmarks.plans
	$(BIN)/python -m benchmarks.lengths

# Installs and downloads nothing, so that it runs on a GPU host with no network: it uses $(PYTHON) as it is.
gpu-check: export PYTHONPATH := engine:client:server:$(PYTHONPATH)
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no CUDA device'"
	timeout 200 $(PYTHON) -m pytest -q --noconftest -m cuda tests/engine/planning/test_cuda.py
	timeout 150 $(PYTHON) -m benchmarks.plans --device cuda --no-compile; status=$$?; \
	timeout 120 $(PYTHON) -m benchmarks.lengths --device cuda --offline --texts 512 && exit $$status

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

# The peers get their own environment, which falls back on the pinned one for torch and Abreast.
$(PEERS): $(READY) benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(.venv-peers/bin/python -c 'import site; print(site.getsitepackages()[0])')/pinned.pth"
	.venv-peers/bin/pip install --quiet -r benchmarks/peers.txt
	touch $@

build/base:
	command -v debootstrap || { apt-get update && apt-get install -y debootstrap debian-archive-keyring; }
	rm -rf $@.part && mkdir -p $@.part
	debootstrap --force-check-gpg --variant=minbase bookworm $@.part
	mv $@.part $@

build/compose/bin/docker-compose:
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/compose" --channel conda-forge docker-compose
