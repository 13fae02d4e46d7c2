"""Just enough of a driver binding to test the emulator, and the compilers that feed it."""

import ctypes
import functools
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from build_support import cuda_toolchain

HERE = Path(__file__).resolve().parent
RUN = HERE / "run"
NON_BLOCKING = 1
MAX_DYNAMIC_SHARED_BYTES = 8
FLOAT16 = 6
PTX_HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"


class DriverError(Exception):
    """Its text is the status's name."""


class Driver:
    """`driver.cuFoo(...)` calls an entry point, and raises unless it succeeds. Ints go as 64 bits."""

    def __init__(self, library: ctypes.CDLL):
        self.library = library

    def __getattr__(self, name: str):
        return functools.partial(self._call, name)

    def _call(self, name: str, *arguments) -> None:
        status = self.library[name](*map(_as_argument, arguments))
        if status:
            text = ctypes.c_char_p()
            self.library.cuGetErrorName(status, ctypes.byref(text))
            raise DriverError(text.value.decode())

    def get(self, name: str, *arguments) -> int:
        """Calls an entry point whose first argument is its result."""
        result = ctypes.c_uint64()
        self._call(name, ctypes.byref(result), *arguments)
        return result.value

    def start(self) -> "Driver":
        self.cuInit(0)
        self.cuCtxSetCurrent(self.get("cuDevicePrimaryCtxRetain", 0))
        return self

    def allocate(self, size: int) -> int:
        return self.get("cuMemAlloc_v2", size)

    def upload(self, array: np.ndarray) -> int:
        address = self.allocate(array.nbytes)
        self.cuMemcpyHtoD_v2(address, np.ascontiguousarray(array), array.nbytes)
        self.cuStreamSynchronize(0)
        return address

    def download(self, address: int, shape, dtype=np.float32, stream: int = 0) -> np.ndarray:
        array = np.empty(shape, dtype)
        self.cuMemcpyDtoHAsync_v2(array, address, array.nbytes, stream)
        return array

    def tensor_map(
        self, address: int, extents, strides, box, swizzle=3, steps=None, kind=FLOAT16
    ) -> np.ndarray:
        """Axes go from the contiguous one outward. `swizzle` is 0 for none, or 1 to 3 for 32 to 128 bytes."""
        result = aligned_bytes(128, 64)
        sizes = np.array(extents, np.uint64), np.array(strides, np.uint64)
        tile = np.array(box, np.uint32), np.array(steps or [1] * len(box), np.uint32)
        self.cuTensorMapEncodeTiled(result, kind, len(extents), address, *sizes, *tile, 0, swizzle, 2, 0)
        return result

    def image_map(
        self, address: int, like: np.ndarray, lower: int, upper: int, step: int, pixels: int
    ) -> np.ndarray:
        """In im2col mode, for images that lie as `like` does, channels last."""
        result = aligned_bytes(128, 64)
        sizes = np.array(like.shape[::-1], np.uint64), np.array(like.strides[-2::-1], np.uint64)
        box = np.full(2, lower, np.int32), np.full(2, upper, np.int32), 64, pixels
        steps = np.array([1, step, step, 1], np.uint32)
        self.cuTensorMapEncodeIm2col(result, FLOAT16, 4, address, *sizes, *box, steps, 0, 3, 2, 0)
        return result

    def launch_early(self, function: int, pointer: int) -> None:
        """One thread, with programmatic stream serialization."""
        attribute, value = np.array([6, 0, 1, *[0] * 15], np.int32), np.array(pointer, np.int64)
        config = np.frombuffer(struct.pack("7I2QI4x", *[1] * 6, 0, 0, attribute.ctypes.data, 1), np.uint8)
        self.cuLaunchKernelEx(config, function, np.array([value.ctypes.data], np.uint64), None)

    def function(self, image: bytes, name: str) -> int:
        return self.get("cuModuleGetFunction", self.get("cuModuleLoadData", image), name.encode())

    def launch(self, function: int, grid, block, *arguments, shared: int = 0, stream: int = 0) -> None:
        """An int argument is a pointer, or any shorter integer. Pass the rest as NumPy values."""
        values = [np.array(np.int64(value) if isinstance(value, int) else value) for value in arguments]
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        self.cuLaunchKernel(function, *_extents(grid), *_extents(block), shared, stream, pointers, None)


def aligned_bytes(count: int, alignment: int) -> np.ndarray:
    space = np.zeros(count + alignment, np.uint8)
    return space[-space.ctypes.data % alignment :][:count]


def _as_argument(value):
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    return ctypes.c_uint64(value) if isinstance(value, int) else value


def _extents(extents: int | Sequence[int]) -> tuple[int, ...]:
    return (extents, 1, 1) if isinstance(extents, int) else (*extents, 1, 1)[:3]


@functools.cache
def built_library() -> Path:
    search_path = subprocess.check_output([RUN, "printenv", "LD_LIBRARY_PATH"], text=True)
    return Path(search_path.strip().split(":")[0]) / "libcuda.so.1"


@functools.cache
def find_nvcc() -> str | None:
    toolchain = cuda_toolchain.find()
    return toolchain and toolchain.nvcc


@functools.cache
def compile_cuda(name: str, targets: tuple[str, ...] = ("80",)) -> bytes:
    """kernels/NAME.cu as a fatbin that holds PTX for each target."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "kernels.fatbin"
        codes = [f"-gencode=arch=compute_{target},code=compute_{target}" for target in targets]
        source = HERE / "kernels" / f"{name}.cu"
        options = ["-fatbin", "--no-compress", "--expt-relaxed-constexpr", f"-I{HERE.parents[1] / 'csrc'}"]
        subprocess.run([find_nvcc(), *options, *codes, source, "-o", output], check=True)
        return output.read_bytes()


def ptx_kernel(
    body: str, parameters: str = ".param .u64 data", target: str = "sm_80", bounds: str = ""
) -> bytes:
    """A module with one kernel, called `kernel`."""
    header = PTX_HEADER.replace("sm_80", target)
    return f"{header}.visible .entry kernel({parameters}){bounds}\n{{\n{body}\n}}\n".encode()


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """The bits of finite float32 values, rounded to nearest even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)
