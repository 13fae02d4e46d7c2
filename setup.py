"""Builds the one extension module, through CMake and Ninja."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import cmake
import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
sys.path.insert(0, str(ROOT / "build_support"))

import cuda_toolchain  # noqa: E402
import progress  # noqa: E402

NINJA = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"


def is_up_to_date(folder: Path, target: str) -> bool:
    return b"no work to do" in subprocess.run([NINJA, "-C", folder, "-n", target], capture_output=True).stdout


class CMakeBuild(build_ext):
    user_options: ClassVar = [
        *build_ext.user_options,
        ("minimal", None, "leave out CUDA, and all but this processor's best instruction set"),
    ]
    minimal = False

    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        cmake_program = str(Path(cmake.CMAKE_BIN_DIR) / "cmake")
        configure = [
            *(cmake_program, "-S", str(ROOT), "-B", str(folder), "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            "-DCMAKE_SUPPRESS_REGENERATION=ON",  # Every build configures first.
            f"-DCMAKE_MAKE_PROGRAM={shutil.which(NINJA)}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            # A minimal build needs no nvcc. CMake remembers the last one, so what it compiled stays valid.
            *([] if self.minimal else cuda_toolchain.cmake_options()),
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)  # Its complaints go to stderr.
        # The whole module does all that the minimal one does, so it is kept for as long as it is current.
        is_minimal = self.minimal and not is_up_to_date(folder, "_native")
        progress.run_ninja([cmake_program, "--build", str(folder), *["--target", "_minimal"] * is_minimal])

        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # Writing over a loaded module would crash its process.
        shutil.copy((folder / "minimal" if is_minimal else folder) / target.name, target)


setup(ext_modules=[Extension("pykernels._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
