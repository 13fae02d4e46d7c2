# Each target makes the virtual environment that it needs, and builds the extension in place.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUN := PYTHONPATH=. $(BIN)/python
# Python compiles a module when it is first imported, and most of these never are.
INSTALL := $(BIN)/python -m pip install -q --no-compile
BUILD := $(BIN)/python setup.py -q build_ext --inplace
MAKEFLAGS += --no-print-directory
# A folder of Matrix Market files, for `make test` and `make bench`.
MATRICES ?=
MATRIX_OPTION := $(if $(MATRICES),--matrices=$(MATRICES))
# Folders of Kaldi computations and of packing problems, for `make bench-scheduler`.
KALDI ?=
PACKING ?=
# The files that `make bench-models` runs.
MODELS ?= copy_gates model_gates narrow_gates language_gates pretrained fine_tuning_gates
# The steps of `make gpu-check` to run, by name. By default, all.
STEPS ?=
# For `make gpu-estimate`, such as --only=cases, --json=FILE or --pin.
ESTIMATE_OPTIONS ?=
# For `make test-opinfo`, such as --verbose, --again=fail or an entry's name.
OPINFO_OPTIONS ?=
# Empty where there is a real GPU. It is worked out when a recipe runs, after the build.
EMULATOR = $$($(RUN) -c 'import pykernels as pk; print("tests/emulator/run --arch sm_90" * (pk.devices() == ["cpu"]))')
# Further threads of NumPy and PyTorch would only wait for the core that the other test process has.
QUIET_THREADS = OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 OMP_WAIT_POLICY=passive
WAIT_FOR_BOTH = status=$$?; wait $$! && exit $$status
CPP_FILES = $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.c' -o -name '*.cu' -o -name '*.cuh')

# The tests start many processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-release test-compatibility test-install test-sanitize test-arm test-large test-opinfo test-oldest-torch test-random-modules gpu-check gpu-estimate bench bench-loops bench-elementwise bench-precision bench-attention bench-models bench-compile bench-growth chart bench-scheduler bench-check lint format build toolchain browser emulator report-picture clean
.PRECIOUS: $(VENV)/%.installed

# With no GPU to use, it builds only what this processor needs, while pip installs the example's packages.
demo: $(VENV)/build.installed
	@$(MAKE) -s $(VENV)/examples.installed & \
	  if $(BIN)/python build_support/nvidia_driver.py; then wait $$! && $(MAKE) build; \
	  else $(BUILD) --minimal; $(WAIT_FOR_BOTH); fi
	$(RUN) examples/train_digits.py

# pip, and PyCUDA's build, each take minutes on one core, so the other builds fill the time beside them.
test: toolchain
	@nice $(MAKE) -o toolchain emulator build & \
	  $(MAKE) -s $(VENV)/test.installed $(VENV)/cute.installed browser && $(RUN) tests/emulator/install_pycuda.py; $(WAIT_FOR_BOTH)
	$(EMULATOR) env $(QUIET_THREADS) $(RUN) -m pytest -q -n 2 --dist worksteal $(MATRIX_OPTION)

# These take too long for every change.
test-release: test-compatibility test-install test-sanitize test-arm test-large test-opinfo test-oldest-torch test-random-modules

test-compatibility: $(VENV)/test.installed build
	BIN=$(BIN) tests/builds/compatibility.sh

test-install: | $(VENV)/pyvenv.cfg
	BIN=$(BIN) tests/builds/install.sh

test-sanitize: $(VENV)/test.installed toolchain
	BIN=$(BIN) tests/builds/sanitize.sh

test-arm: $(VENV)/build.installed
	BIN=$(BIN) tests/builds/arm.sh

test-large: $(VENV)/test.installed build
	$(RUN) -m pytest -q -m large

test-opinfo: $(VENV)/test.installed build
	$(RUN) -m tests.opinfo $(OPINFO_OPTIONS)

test-oldest-torch: build
	BIN=$(BIN) tests/builds/oldest_torch.sh

test-random-modules: $(VENV)/test.installed build
	$(RUN) -m tests.random_modules --count 20000 --jobs $$(nproc)

# It uses the Python that it finds, and installs nothing.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(STEPS)

# The emulated card has an H100's memory, of which the host lends only what is written.
gpu-estimate: $(VENV)/test.installed build
	PYKERNELS_HOPPER=1 PYKERNELS_EMULATOR_MEMORY=80000000000 tests/emulator/run --arch sm_90 \
	  env $(RUN) -m benchmarks.estimate $(ESTIMATE_OPTIONS)

# Without the first two variables OpenBLAS uses its best kernels. With the third its threads go to sleep sooner.
BENCH = env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE OPENBLAS_THREAD_TIMEOUT=24 PYTHONPATH=.
BENCH_TESTS = $(BIN)/python -m pytest -q --benchmark-quiet $(MATRIX_OPTION)

bench: $(VENV)/test.installed $(VENV)/peers.installed build
	$(BENCH) $(BENCH_TESTS) benchmarks/cpu/test_gates.py benchmarks/cpu/test_winograd_gates.py --benchmark-json=build/speed.json
	grep -q test_avx2 build/speed.json || ! grep -q avx2 /proc/cpuinfo || \
	  $(BENCH) PYKERNELS_ISA=avx2 OPENBLAS_CORETYPE=Haswell $(BENCH_TESTS) benchmarks/cpu/test_gates.py::test_avx2

bench-loops: $(VENV)/test.installed $(VENV)/peers.installed build
	$(BENCH) $(BENCH_TESTS) benchmarks/cpu/test_loop_gates.py

bench-elementwise: $(VENV)/test.installed $(VENV)/peers.installed build
	$(BENCH) $(BENCH_TESTS) benchmarks/cpu/test_elementwise_gates.py benchmarks/cpu/test_values_gates.py

# oneDNN is held off AMX, which our kernels do not use.
bench-precision: $(VENV)/test.installed build
	$(BENCH) ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16 $(BENCH_TESTS) benchmarks/cpu/test_precision_gates.py

bench-attention: $(VENV)/test.installed build
	$(BENCH) $(BENCH_TESTS) benchmarks/cpu/test_attention_gates.py

# It downloads pretrained models from the Hugging Face hub.
bench-models: $(VENV)/test.installed $(VENV)/models.installed build
	$(BENCH) $(BENCH_TESTS) $(MODELS:%=benchmarks/cpu/test_%.py) --benchmark-json=build/models.json

bench-compile: $(VENV)/test.installed build
	$(BENCH) $(BENCH_TESTS) benchmarks/cpu/test_compile_gates.py

bench-growth: $(VENV)/test.installed build
	$(BENCH) $(BENCH_TESTS) benchmarks/cpu/test_growth_gates.py

# Redraws the README's chart from the last `make bench` and `make bench-models`, or from the medians of several.
RUNS ?= build/speed.json build/models.json
chart: $(VENV)/test.installed
	$(RUN) benchmarks/chart.py $(RUNS) docs/speed.svg

bench-scheduler: $(VENV)/test.installed build
	$(RUN) -m pytest -q benchmarks/scheduler --benchmark-quiet $(if $(KALDI),--kaldi=$(KALDI)) $(if $(PACKING),--packing=$(PACKING))

# Runs every benchmark once on small data, and times nothing.
bench-check: $(VENV)/test.installed build
	tests/emulator/run --arch sm_90 env $(QUIET_THREADS) $(RUN) -m pytest -q -n 2 --dist worksteal benchmarks --benchmark-disable

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=. $(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run -Werror $(CPP_FILES)

format: $(VENV)/lint.installed
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

build: toolchain
	@$(BUILD)

toolchain: $(VENV)/build.installed
	@wheels=$$($(BIN)/python build_support/cuda_toolchain.py) && { [ -z "$$wheels" ] || $(INSTALL) $$wheels; }

emulator:
	tests/emulator/run true

browser:
	tests/support/install_browser.sh

# Redraws the README's picture.
report-picture: $(VENV)/picture.installed build browser
	$(RUN) tests/report_picture.py docs/report.png

clean:
	rm -rf build dist *.egg-info pykernels/*.so

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# Only its headers are wanted, as a second witness for the emulator.
$(VENV)/cute.installed: | $(VENV)/pyvenv.cfg
	$(INSTALL) --no-deps nvidia-cutlass==4.2.0.0
	@touch $@

# The dependency groups are in pyproject.toml.
$(VENV)/%.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing the '$*' group of packages into $(VENV)"
	@$(INSTALL) "pip>=25.1"
	@$(INSTALL) --group $*
	@touch $@
