#!/bin/sh
# Runs the property tests and the fuzzers on a build with AddressSanitizer and UBSan, CUDA's host code included.
# tests/conftest.py makes generated code report to the sanitizer too. The arguments, if any, go to pytest.
name=sanitize
. "$(dirname "$0")/common.sh"

flags="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
# shellcheck disable=SC2046
build_package -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="$flags" -DPython_EXECUTABLE="$BIN/python" \
  $(PYTHONPATH=build_support "$BIN/python" -c "from cuda_toolchain import cmake_options; print(*cmake_options())")

[ $# -gt 0 ] || set -- tests/pykernels tests/scheduler tests/opinfo tests/test_known_faults.py tests/test_winograd.py \
  tests/cuda/test_kernels.py tests/cuda/test_attention.py tests/cuda/test_rows.py tests/cuda/test_moving.py \
  --ignore-glob "tests/scheduler/test_report*.py" --ignore tests/scheduler/test_allocations.py \
  -k "not little_memory"  # A cap on memory leaves the sanitizer no room.
# Python does not free everything at its exit, so leaks are left to tests/test_load.py.
exec tests/emulator/run --arch sm_90 env PYTHONPATH="$work/site" \
  LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1" \
  UBSAN_OPTIONS=print_stacktrace=1 \
  "$BIN/pytest" -q --capture=sys -n 2 --dist worksteal -o pythonpath="$work/site ." "$@"
