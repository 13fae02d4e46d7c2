"""Hand-written kernels that compute `out = activation(alpha * result + beta * out + bias)`."""

from pykernels._dense import conv2d, conv2d_backward_data, conv2d_backward_filter, matmul
from pykernels._device_array import DeviceArray
from pykernels._machine import __version__, devices, get_num_threads, set_num_threads
from pykernels._sparse import SparseMatrix, spmv
from pykernels._transfer import to_device

__all__ = [
    "DeviceArray",
    "SparseMatrix",
    "__version__",
    "conv2d",
    "conv2d_backward_data",
    "conv2d_backward_filter",
    "devices",
    "get_num_threads",
    "matmul",
    "set_num_threads",
    "spmv",
    "to_device",
]
