#!/bin/sh
# Cross-compiles for Arm, and runs the kernels' tests in Debian's arm64 Python under qemu-user: on a processor
# with the bfloat16 and dot-product instructions, and on one without.
name=arm
. "$(dirname "$0")/common.sh"

if [ "$(uname -m)" = aarch64 ]; then
  echo "This machine is Arm, so make test runs the NEON kernels."
  exit 0
fi
command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null ||
  install_from_debian g++-aarch64-linux-gnu qemu-user

root=$work/root
if [ ! -e "$work/unpacked" ]; then
  # apt works in a folder of its own, so the machine's packages do not change.
  mkdir -p "$work/apt/lists/partial" "$work/apt/archives/partial" "$root"
  touch "$work/apt/status"
  arm_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
      -o Dir::State="$work/apt" -o Dir::State::status="$work/apt/status" -o Dir::Cache="$work/apt" "$@"
  }
  arm_apt update
  arm_apt install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
  [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
  version=$(readlink "$root/usr/bin/python3" | sed s/python//)
  # Later releases of PyTorch for Arm need CUDA's libraries.
  "$BIN/python" -m pip install -q --target "$work/wheels" --only-binary :all: --python-version "$version" \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    numpy scipy ml_dtypes llvmlite threadpoolctl pytest
  "$BIN/python" -m pip install -q --target "$work/wheels" --only-binary :all: --python-version "$version" \
    --platform manylinux_2_28_aarch64 --no-deps "torch==2.8.*" typing_extensions sympy "mpmath<1.4"
  touch "$work/unpacked"
fi

python=$(readlink "$root/usr/bin/python3")
printf '#!/bin/sh\nexec qemu-aarch64 -L "%s" "%s" "$@"\n' "$root" "$root/usr/bin/$python" >"$work/python"
chmod +x "$work/python"
build_package -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DPython_EXECUTABLE="$work/python" -DPython_INCLUDE_DIR="$root/usr/include/$python"

on_processor() {
  processor=$1
  shift
  PYTHONPATH="$work/site:$work/wheels" QEMU_CPU=$processor "$work/python" \
    -m pytest -q -p no:cacheprovider -o pythonpath="$work/site ." "$@" >"$work/${processor%%,*}.log" 2>&1
}
on_processor cortex-a72 -k neon tests/pykernels tests/test_known_faults.py tests/scheduler/test_ops.py \
  tests/scheduler/test_elementwise.py tests/scheduler/test_row_ops.py tests/scheduler/passes/test_stage.py \
  tests/scheduler/test_layer_ops.py tests/scheduler/passes/test_weights.py &
plain=$!
status=0
# The reference's libraries would use SVE, which is slow to emulate.
on_processor max,sve=off,sme=off,pauth=off -k "neon and (bfloat16 or int8)" tests/pykernels || status=1
wait $plain || status=1
cat "$work/cortex-a72.log" "$work/max.log"
exit $status
