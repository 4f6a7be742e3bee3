FTHOST := $(abspath $(or $(CARGO_TARGET_DIR),target))/release/fthost
# The profile `ci` has overflow checks and debug assertions. PROFILE=release tests the build that users install.
PROFILE := ci
TEST := cargo test --profile $(PROFILE) --locked

.PHONY: build demo test test-quick test-cases test-installs test-sdks test-slurm test-kernels lint
.PHONY: bench bench-families bench-preference bench-growth bench-devices bench-trainer bench-server bench-launches

build:
	cargo build --release --locked

# Fine-tunes SmolLM2 five times in a loop. The first run downloads it (270 MB).
demo: build
	guest=$$(scripts/build-guest repeat) && cd examples/repeat && "$(FTHOST)" run "$$guest" --memory 1GiB

test:
	scripts/build-guest test-guest >/dev/null
	$(TEST) --no-fail-fast

# For the edit loop: the tests of the engine, the models, the data and the worker, all in process.
# It builds incrementally, and builds neither wasmtime nor the binary.
test-quick:
	cargo test --locked -p fthost-engine -p fthost-model -p fthost-data -p fthost-worker -- --skip emulated_cuda

# Trains the models of examples/cases at their real widths. It needs 8 GiB of memory and of disk, and installs
# transformers as `make bench` does.
test-cases: build
	cargo test --release --locked --test e2e -- --ignored --nocapture cut_to_two_layers
	python3 tests/bench/cut_cases.py --fthost "$(FTHOST)"

# Installs from git, from packages and from an archive, and trains with each binary. It builds twice more.
# It also runs the demo, builds each SDK as a package of its ecosystem, and tries gpu-check's bundle on emulated cards.
test-installs: demo
	scripts/gpu-check bundle
	tar xf target/gpu-check.tar.gz -C target
	EMULATED_CUDA_DEVICES=8.0:4096,8.0:4096 scripts/with-emulated-cuda \
	  target/gpu-check/gpu-check run --small --parts doctor offload nccl
	scripts/check-sdk-packages "$(FTHOST)"
	scripts/check-installs

# Makes, builds and runs a new project in each language. It needs the network, Python 3 and Node.js 20.19.
test-sdks:
	$(TEST) --test e2e -- --ignored projects::

# Starts a private cluster of two nodes. It needs root and Slurm: see the script.
test-slurm:
	scripts/build-guest test-guest >/dev/null
	$(TEST) --test e2e --no-run
	scripts/with-slurm $(TEST) --offline --test e2e -- --ignored --test-threads 1 slurm::

# Executes the kernels' real PTX, and checks their machine code, with no GPU. The first run installs NVRTC with pip.
test-kernels: build
	python3 -m venv target/tools
	target/tools/bin/pip install --quiet -r tests/kernels/requirements.txt
	target/tools/bin/python tests/kernels/check.py --fthost "$(FTHOST)"
	target/tools/bin/python tests/kernels/planted_faults.py --fthost "$(FTHOST)"

lint:
	cargo fmt --all --check
	rustfmt --check --edition 2024 host/model/src/families/*.rs
	cargo clippy --workspace --all-targets --locked -- -D warnings

# In the next five, CONFIG names another config, and ROUNDS says how often each side runs.
BENCH = --fthost "$(FTHOST)" --guest "$$(scripts/build-guest test-guest)" \
  $(if $(CONFIG),--config "$(CONFIG)") $(if $(ROUNDS),--rounds $(ROUNDS))

# Runs fthost and its peers in turn, and prints the table of speed targets.
bench: build
	cargo bench --locked --bench products --no-run
	python3 tests/bench/bench.py $(BENCH)

# Shows that DPO raises held-out preference accuracy, and times it beside LLaMA-Factory.
bench-preference: build
	python3 tests/bench/preference.py --fthost "$(FTHOST)"

# Runs Qwen3.5, Gemma 3 and Qwen3 MoE at their real widths, beside transformers with PEFT.
bench-families: build
	cargo bench --locked --bench products --no-run
	python3 tests/bench/families.py $(BENCH)

# Runs ten times the rows, the length, the calls and the runs at once.
bench-growth: build
	python3 tests/bench/growth.py $(BENCH)

# Runs two workers beside one, and offloading beside the leanest plan without it.
bench-devices: build
	python3 tests/bench/devices.py $(BENCH)

# Runs a guest's own loop beside run-exp, and its sampling beside transformers.
bench-trainer: build
	python3 tests/bench/trainer.py $(BENCH)

# Times ps and the page over 10,000 finished jobs.
bench-server: build
	python3 tests/bench/server.py --fthost "$(FTHOST)"

# Counts the launches of a step and of a sampled token for Qwen3-8B, with no GPU. KERNELS=1 lists each kernel's count.
bench-launches: build
	python3 tests/bench/launches.py --fthost "$(FTHOST)" $(if $(KERNELS),--kernels)
