#!/bin/sh
# Installs the committed tree in each of three ways, into a new environment outside the checkout, and runs the
# digits example there. The wheel has the CUDA kernels, and is built with no nvcc on the path.
name=install
. "$(dirname "$0")/common.sh"

checkout=$PWD
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
git clone -q . "$away/source"
cp examples/train_digits.py "$away"
cd "$away"
unset PYTHONPATH CUDA_HOME CUDA_PATH LD_LIBRARY_PATH
"$BIN/python" -m venv tools
tools/bin/pip install -q build auditwheel patchelf
PATH=$away/tools/bin:$(echo "$PATH" | tr : '\n' | while read -r folder; do
  [ -e "$folder/nvcc" ] || printf '%s:' "$folder"
done)/nonexistent
command -v c++ >/dev/null || { echo "nvcc is in the same folder as c++, so it cannot be hidden." >&2; exit 1; }

tools/bin/python -m build --outdir dist source >build.log 2>&1 || { tail -50 build.log; exit 1; }
auditwheel repair --wheel-dir repaired dist/*.whl
if tools/bin/python -m zipfile --list repaired/*.whl | grep -iE 'emulator|libcuda|^tests/'; then
  echo "The wheel holds test files." >&2
  exit 1
fi

try() {
  echo "Installing $1"
  rm -rf venv
  "$BIN/python" -m venv venv
  venv/bin/pip install -q "$1"
  venv/bin/python -m pykernels info | tee info.log
  venv/bin/pip install -q scikit-learn tqdm
  venv/bin/python train_digits.py | grep -E 'held-out accuracy: 9[7-9]'
}
try repaired/*.whl
grep -q "CUDA 1" info.log
# The wheel was built from the sdist, so these two need not compile the CUDA kernels again.
export PYKERNELS_CUDA=0
try dist/*.tar.gz
try "git+file://$checkout"
