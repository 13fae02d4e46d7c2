#!/bin/sh
# Checks that the last release's programs still work. That release is taken from git's history and built, and
# saves some plans and pickles. Today's library then loads those, and runs that release's examples and manual.
name=compatibility
. "$(dirname "$0")/common.sh"

release=e0bb0a0
git cat-file -e $release || { echo "This needs the history back to $release: git fetch --unshallow" >&2; exit 1; }
today=$PWD old=$work/$release

if [ ! -e "$old/built" ]; then
  mkdir -p "$old"
  git archive $release | tar -x -C "$old"
  echo "Building release $release"
  # It has little to compute, so it is not optimised.
  (cd "$old" && PYKERNELS_CUDA=0 CMAKE_ARGS=-DCMAKE_CXX_FLAGS_RELEASE=-O0 "$BIN/python" setup.py -q build_ext --inplace) \
    >"$old/build.log" 2>&1 || { tail -50 "$old/build.log"; exit 1; }
  touch "$old/built"
fi

rm -rf "$work/saved" "$work/programs"
mkdir "$work/saved" "$work/programs"
(cd "$old" && PYTHONPATH=. "$BIN/python" "$today/tests/compatibility/save.py" "$work/saved")
git archive $release README.md docs examples | tar -x -C "$work/programs"

exec tests/emulator/run --arch sm_90 env PYTHONPATH=. "$BIN/python" -m pytest -q tests/compatibility/check.py "$@"
