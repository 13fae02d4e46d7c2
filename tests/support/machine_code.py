"""NVIDIA's disassembler, for the tests of what ptxas makes."""

import os
import re
import shutil
import subprocess
import sys

_FOLDERS = os.pathsep.join([*(f"{folder}/nvidia/cu13/bin" for folder in sys.path), os.environ["PATH"]])
_KERNEL = re.compile(r"^\t\.section\t\.text\.(\w+),", re.MULTILINE)
_OPCODE = re.compile(r"^ +/\*[0-9a-f]{4,}\*/ +(?:@!?\w+ )?([\w.]+)", re.MULTILINE)


def run_tool(name, *arguments, folder=None):
    program = shutil.which(name, path=_FOLDERS)
    assert program, "install nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm"
    return subprocess.check_output([program, *arguments], text=True, cwd=folder)


def opcodes_in(cubin):
    """For each kernel, its SASS opcodes in order."""
    _, *parts = _KERNEL.split(run_tool("nvdisasm", "--print-code", "--no-dataflow", cubin))
    return {name: _OPCODE.findall(code) for name, code in zip(parts[::2], parts[1::2], strict=True)}
