"""Hand-written kernels that compute `out = activation(alpha * result + beta * out + bias)`."""

from pykernels._arrays.device import DeviceArray
from pykernels._arrays.transfer import to_device
from pykernels._attention import attention, attention_backward
from pykernels._dense import conv2d, conv2d_backward_data, conv2d_backward_filter, matmul
from pykernels._machine import __version__, devices, get_num_threads, set_num_threads
from pykernels._sparse.matrix import SparseMatrix, spmv
from pykernels._torch_backend import register as _register_torch_backend

_register_torch_backend()

__all__ = [
    "DeviceArray",
    "SparseMatrix",
    "__version__",
    "attention",
    "attention_backward",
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
