# For the scripts that build the extension in another way, under build/NAME, and test that. They take NAME as
# $name, and the virtual environment's programs from $BIN.
set -eu
cd "$(dirname "$0")/../.."
BIN=$(realpath "${BIN:-.venv/bin}")
work=$PWD/build/$name
mkdir -p "$work"

# Leaves the package in $work/site. Its arguments go to CMake.
build_package() {
  "$BIN/cmake" -S . -B "$work/objects" -G Ninja -DCMAKE_MAKE_PROGRAM="$BIN/ninja" \
    -Dpybind11_DIR="$("$BIN/python" -m pybind11 --cmakedir)" "$@" >/dev/null
  "$BIN/cmake" --build "$work/objects"
  mkdir -p "$work/site"
  rm -rf "$work/site/pykernels"
  cp -r pykernels "$work/site"
  rm -f "$work/site/pykernels/"*.so
  cp "$work/objects/"_native*.so "$work/site/pykernels"
}

install_from_debian() {
  [ "$(id -u)" = 0 ] || { echo "This needs the Debian packages $*." >&2; exit 1; }
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
}
