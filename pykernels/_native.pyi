"""The C++ module. Private: it trusts `pykernels` and `scheduler` to keep addresses inside their arrays."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Address: TypeAlias = tuple[int, int]  # A block of memory, and a byte offset in it.
_Block: TypeAlias = tuple[int, int, int]  # Start, end and size.

_Shared: TypeAlias = tuple[int, Collection[int]]  # A buffer's bytes, and the commands that use it.
_Port: TypeAlias = tuple[str, np.dtype[Any], Sequence[int], int, bool]  # Ends with its block, and if written.

MAX_RANK: int
MAX_THREADS: int
MAX_ROUND_AXES: int  # The loops whose indices one view may take.
OPCODES: dict[str, Opcode]  # The table in csrc/core/opcodes.h.
MAP_LIMITS: tuple[int, int, int]  # The inputs, instructions and depth that one launch takes on every device.
MAX_STAGED_OPERANDS: int
STAGED_THREADS: int
MAX_BUNDLE_WORDS: int
CUDA_VERSION: str | None  # None if it was built without CUDA, and then the last section is absent.

# What to compute.

class Opcode:
    arity: int
    is_cheap: bool
    is_step: bool
    is_test: bool
    enumerator: str

class StagedMap:
    def __init__(self, operands: int, units: int, sum: tuple[np.dtype[Any], float] | None) -> None: ...

class Sparse:
    """A matrix in any form, on any device. It is made as compressed rows on the host."""

    def __init__(
        self,
        rows: int,
        columns: int,
        indptr: NDArray[np.int64],
        indices: NDArray[np.int64],
        data: NDArray[Any],
    ) -> None: ...
    def arrays(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Copies of data, indices and indptr, on the host."""
    def pattern(self) -> Sparse:
        """The form that takes other values. If that is a new one, it has no `arrays`."""
    @property
    def nbytes(self) -> int: ...
    @property
    def form(self) -> str: ...
    @property
    def cycles(self) -> float:
        """What a product should cost one core, for a matrix on the host."""

class GeneratedCode: ...

def sparse_to_host(matrix: Sparse, finds_structure: bool) -> Sparse: ...
def wrap_function(address: int, owner: object) -> GeneratedCode:
    """A C function of x and the sums, which `owner` keeps in memory."""

class Operation:
    def with_scale(self, out_scale: float) -> Operation:
        """The same product of int8, with a third input that scales each channel's sums to float32."""

    def with_winograd_tile(self, tile: int) -> Operation: ...
    def with_packing(self) -> Operation:
        """A matmul or convolution whose launch may ask for its second input packed."""

    def with_tail(self, gradient_of: str, sums: str) -> Operation:
        """See Tail in csrc/core/operation.h. `prepare` raises NotImplementedError if it declines."""

    def with_residual(self) -> Operation:
        """A matmul or convolution whose beta scales a last input rather than `out`."""

def matmul(
    alpha: complex, beta: complex, activation: str | None, out_dtype: np.dtype[Any] | None, tf32: bool
) -> Operation: ...
def conv(
    name: str,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int],
    groups: int,
    result_shape: Sequence[int] | None,
    alpha: complex,
    beta: complex,
    activation: str | None,
    out_dtype: np.dtype[Any] | None,
    tf32: bool,
    engine: str,
) -> Operation: ...
def spmv_on_pattern(pattern: Sparse, gradient: bool, alpha: complex, beta: complex) -> Operation: ...
def spmv(matrix: Sparse, code: GeneratedCode | None, alpha: complex, beta: complex) -> Operation: ...
def map(dtype: np.dtype[Any], program: Sequence[tuple[str, complex]]) -> Operation: ...
def reduce(name: str, alpha: float = 1, beta: float = 0) -> Operation: ...
def moments() -> Operation: ...
def max_pool(
    backward: bool,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Operation: ...
def uniform() -> Operation: ...
def dropout_mask(chance: float) -> Operation: ...
def attention(
    op: str,
    causal: bool,
    has_mask: bool,
    has_lse: bool,
    scale: float | None,
    dropout: float,
    betas: Sequence[float],
) -> Operation: ...
def results_of(
    attention: Operation, inputs: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]
) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """Checks the inputs' shapes and types, and gives those of the results."""

MAX_HEAD_SIZE: int

def softmax(name: str) -> Operation: ...
def row_norm(centres: bool, backward: bool, epsilon: float) -> Operation: ...
def scan(axis: int, multiplies: bool) -> Operation: ...
def sort(axis: int, descending: bool) -> Operation: ...
def arg_extreme(axis: int, largest: bool) -> Operation: ...
def gather(axis: int, wraps: bool) -> Operation: ...
def scatter(axis: int, wraps: bool, combine: str) -> Operation: ...
def take_rows(backward: bool, padding_index: int | None, beta: float = 0) -> Operation: ...
def round_copy(writes: bool) -> Operation: ...
def reserve() -> Operation: ...
def check_scalar(op: str, argument: str, value: object, dtype: np.dtype[Any]) -> None: ...

# Eager calls.

def call(
    operation: Operation, inputs: tuple[NDArray[Any], ...], out: NDArray[Any] | None
) -> NDArray[Any]: ...
def call_several(operation: Operation, inputs_and_outs: dict[str, NDArray[Any]]) -> None: ...
def view_memory(
    owner: object,
    address: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int],
    stride_unit: int,
) -> NDArray[Any]:
    """An array over memory that `owner` keeps alive. Strides count `stride_unit` bytes."""

def read_capsule(
    op: str, argument: str, capsule: object
) -> tuple[object, int, np.dtype[Any], tuple[int, ...], tuple[int, ...], bool | None]:
    """What keeps it alive, the address, type, shape, strides in bytes, and whether it is read-only.

    The last is None for a capsule from before DLPack 1, which cannot say.
    """

def make_capsule(
    keeper: object,
    address: int,
    device: tuple[int, int],
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int],
    is_copy: bool,
) -> object: ...

make_versioned_capsule = make_capsule

# Plans.

class Operand:
    """A strided part of a buffer. Strides and offset are in elements."""

    def __init__(
        self, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int], buffer: int, offset: int
    ) -> None: ...
    def overlaps(self, other: Operand) -> bool: ...

class Launch:
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def kernel(self) -> str: ...
    @property
    def moved_bytes(self) -> int:
        """So many of the packed bytes, at the start, hold every weight as it was."""
    @property
    def packed_bytes(self) -> int:
        """If it is not 0, the launch must be given what `pack` makes in place of its second input."""

    def pack(self, weights: NDArray[Any], packed: NDArray[Any]) -> None:
        """`weights` has the strides that the launch was prepared for."""

class Script:
    def add_call(
        self, launch: Launch, operands: Sequence[_Address], workspace: _Address, label: str
    ) -> None: ...
    def begin_loop(self, rounds: int, count: _Address) -> None: ...
    def add_exit(self, condition: _Address) -> None: ...
    def end_loop(self, stop: tuple[_Address, np.dtype[Any], float] | None) -> None: ...
    def play(self, blocks: Sequence[NDArray[Any]]) -> None: ...

class TimedScript:
    @property
    def script(self) -> Script: ...
    def take_seconds(self) -> list[float]:
        """For each call, since this was last asked."""

class DirectRun:
    def __init__(
        self,
        script: Script,
        blocks: Sequence[NDArray[Any] | None],
        owned: Sequence[NDArray[Any]],
        inputs: Sequence[_Port],
        outputs: Sequence[_Port],
    ) -> None: ...
    def run(self, inputs: object, outputs: object) -> dict[str, Any] | None:
        """None, with nothing done, unless all are dense, aligned NumPy arrays that are apart from `owned`."""

class LoadProfile:
    """The bytes in use at each step. Ranges are half-open."""

    def __init__(self, steps: int) -> None: ...
    def add(self, first: int, end: int, nbytes: int) -> None: ...
    def highest(self, first: int, end: int) -> int: ...

def order_commands(
    earlier: Sequence[Collection[int]], arena: Sequence[_Shared], others: Sequence[_Shared]
) -> list[int]:
    """`earlier` has what must precede each command. The arena's peak matters most, then that of all."""

def timed_on_host(script: Script) -> TimedScript: ...
def result_of(
    operation: Operation, inputs: Sequence[Operand], out: Operand | None
) -> tuple[tuple[int, ...], np.dtype[Any]]: ...
def llvm_of(opcode: str, dtype: np.dtype[Any]) -> str: ...
def prepare_staged(map: StagedMap, address: int, owner: object, length: int, cycles: float) -> Launch: ...
def prepare(operation: Operation, inputs: Sequence[Operand], outs: Sequence[Operand]) -> Launch: ...
def arrays_overlap(first: NDArray[Any], second: NDArray[Any]) -> bool: ...
def overlaps_itself(array: NDArray[Any]) -> bool: ...
def peak_bytes(blocks: Sequence[_Block]) -> int: ...
def pack_blocks(
    blocks: Sequence[_Block], alignment: int, capacity: int, capacity_steps: int, /
) -> tuple[list[int], int, int]: ...  # The offsets, their height, and a height that no packing can beat.

# The machine.

def thread_count() -> int: ...
def set_thread_count(n: int) -> None: ...
def limit_default_threads(most: int) -> None: ...
def usable_isas() -> list[str]: ...
def current_isa() -> str: ...
def select_isa(name: str) -> None: ...

# CUDA. A stream is its handle.

class Context:
    @property
    def device(self) -> int: ...
    def is_capturing(self, stream: int) -> bool: ...
    def kernels_used(self) -> list[str]: ...
    def prefer_kernel(self, kernel: str, allows_hopper: bool | None = None) -> None:
        """For tests. Products then prefer kernels whose description has that text.

        None allows the Hopper kernels if they are trusted on this card.
        """

    def assume_multiprocessors(self, count: int) -> None:
        """For tests, which steer the choice of kernels with it. 0 puts back the card's own count."""

class StreamOrder:
    """Orders the uses of some memory, whatever their streams."""

    def __init__(self, context: Context) -> None: ...

class DeviceView:
    """An array on a GPU. Strides and offsets are in bytes. `device` is -1 if an empty array did not say."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    address: int
    device: int
    is_read_only: bool
    is_dense: bool  # In C order, and aligned to 16 bytes.
    def overlaps(self, other: DeviceView) -> bool: ...
    def overlaps_itself(self) -> bool: ...
    def part(
        self, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> DeviceView: ...
    def lend(self, stream: int | None) -> None:
        """Another library is about to use our memory, on `stream`."""

class Player:
    def __init__(self, stream_order: StreamOrder, script: Script, graph_blocks: Sequence[bool]) -> None: ...
    def run(self, blocks: Sequence[DeviceView], stream: int) -> None: ...
    def synchronize(self) -> None: ...

def context_for_device(device: int) -> Context: ...
def context_of(
    op: str, names: Sequence[str], views: Sequence[DeviceView], required: Context | None
) -> Context: ...
def view_foreign(
    op: str,
    argument: str,
    keeper: object,
    address: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    stride_unit: int,
    is_read_only: bool,
    producer_stream: int | None,
    hold_until_done: bool,
) -> DeviceView: ...
def view_interface(
    op: str, argument: str, array: object, interface: object, hold_until_done: bool
) -> DeviceView: ...
def call_on_arrays(
    operation: Operation, names: tuple[str, ...], inputs_and_out: list[Any], stream: int | None
) -> None:
    """Each is a DeviceView, or has the CUDA array interface."""

def timed_on_device(context: Context, script: Script) -> TimedScript: ...
def time_launch(
    context: Context, launch: Launch, operands: Sequence[DeviceView], repeats: int, copies: int = 1
) -> float:
    """Seconds a run. `operands` holds that many sets, which the runs take turns on."""

def allocate(stream_order: StreamOrder, nbytes: int, stream: int) -> DeviceView: ...
def transfer(context: Context, view: DeviceView, array: NDArray[Any], to_device: bool, stream: int) -> None:
    """The two have the same strides, with no gaps."""

def describe_result(
    operation: Operation, inputs: Sequence[DeviceView]
) -> tuple[tuple[int, ...], np.dtype[Any], bool]:
    """Its shape, its type, and whether it should be channels-last."""

def call_on_device(
    context: Context, operation: Operation, inputs_and_out: Sequence[DeviceView], stream: int
) -> None: ...
def opcode_library() -> str: ...
def prepare_staged_on_device(context: Context, map: StagedMap, ptx: str, units_a_thread: int) -> Launch: ...
def prepare_bundle(
    context: Context, ptx: str, words: Sequence[int], pointers: Sequence[tuple[int, int]], blocks: int
) -> Launch: ...
def prepare_on_device(
    context: Context,
    operation: Operation,
    inputs: Sequence[Operand],
    outs: Sequence[Operand],
    guard_out: bool,
    preference: tuple[int, bool | None, str] | None,
) -> Launch: ...
def csr_from_device(
    context: Context,
    rows: int,
    columns: int,
    indptr: DeviceView,
    indices: DeviceView,
    data: DeviceView,
    stream: int,
) -> Sparse: ...
def sparse_to_device(matrix: Sparse, context: Context, finds_structure: bool) -> Sparse: ...
def load_ptx(matrix: Sparse, ptx: str, blocks: int) -> GeneratedCode: ...
def set_hopper_check(check: Callable[[int], bool]) -> None:
    """Given a device, it says whether the Hopper kernels may be used there."""

def identity_of(device: int) -> str:
    """The card's UUID, and the driver's version and file."""

def cards() -> list[tuple[str, int, int, int, bool]]:
    """Each one's name, architecture, multiprocessors and bytes, and whether the kernels run on it."""

def driver_version() -> int: ...
def images() -> dict[str, memoryview]:
    """The embedded fatbins."""

def load_cudnn(paths: Sequence[tuple[str, bool]]) -> str:
    """With a path's flag, only a library that the process already has will do."""
