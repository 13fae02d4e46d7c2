#!/bin/sh
# Runs the importer's tests with the oldest PyTorch that pyproject.toml allows, in an environment of its own.
name=oldest_torch
. "$(dirname "$0")/common.sh"

oldest=$(sed -n 's/^torch = \["torch>=\(.*\)"\]$/\1/p' pyproject.toml)
[ -e "$work/pyvenv.cfg" ] || "$BIN/python" -m venv "$work"
"$work/bin/python" -m pip install -q "pip>=25.1"
"$work/bin/python" -m pip install -q --group build pytest "torch==$oldest"
"$work/bin/python" -m pytest -q -m "not gpu" tests/scheduler/frontends tests/random_modules
