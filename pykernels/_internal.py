"""All that the scheduler may use of pykernels, beyond its public names."""

from pykernels import _native as native
from pykernels._arrays import pages
from pykernels._arrays.device_memory import (
    copy_on_device,
    dense_strides,
    download,
    new_view,
    order_of,
    upload,
)
from pykernels._arrays.host import (
    Array,
    in_library_of,
    is_on_gpu,
    is_tensor,
    mark_written,
    readable,
    writable,
)
from pykernels._arrays.libraries import OWN, current_stream, device_view, library_of
from pykernels._arrays.transfer import host_copy, on_host
from pykernels._codegen import bundle_ptx, dataflow
from pykernels._codegen.jit import why_host_cannot_compile
from pykernels._codegen.map_device import staged_for_device, why_device_cannot_compile
from pykernels._codegen.map_llvm import staged_for_host
from pykernels._cuda import (
    LEGACY_STREAM,
    check_no_stream,
    context_for,
    device_name,
    has_cudnn,
    stream_handle,
)
from pykernels._dense import ENGINES, Activation, Engine, IntOrPair, checked_engine
from pykernels._dtypes import (
    BFLOAT16,
    DTYPES,
    FLOAT32,
    FLOATS,
    INT8,
    NUMBERS,
    DType,
    as_dtype,
    epsilon_of,
    is_widening,
    kind_of,
    optional_dtype,
    wide_type,
)
from pykernels._errors import PicklableError, WarnsOfAssignment, warn_of_assignment
from pykernels._native import MAX_RANK, MAX_ROUND_AXES
from pykernels._selftest import fingerprint
from pykernels._sparse.matrix import (
    moved_to,
    not_a_matrix,
    options_of,
    pattern_operation,
    rows_of,
    spmv_operation,
    with_generated_code,
)

__all__ = [
    "BFLOAT16",
    "DTYPES",
    "ENGINES",
    "FLOAT32",
    "FLOATS",
    "INT8",
    "LEGACY_STREAM",
    "MAX_RANK",
    "MAX_ROUND_AXES",
    "NUMBERS",
    "OWN",
    "Activation",
    "Array",
    "DType",
    "Engine",
    "IntOrPair",
    "PicklableError",
    "WarnsOfAssignment",
    "as_dtype",
    "bundle_ptx",
    "check_no_stream",
    "checked_engine",
    "context_for",
    "copy_on_device",
    "current_stream",
    "dataflow",
    "dense_strides",
    "device_name",
    "device_view",
    "download",
    "epsilon_of",
    "fingerprint",
    "has_cudnn",
    "host_copy",
    "in_library_of",
    "is_on_gpu",
    "is_tensor",
    "is_widening",
    "kind_of",
    "library_of",
    "mark_written",
    "moved_to",
    "native",
    "new_view",
    "not_a_matrix",
    "on_host",
    "optional_dtype",
    "options_of",
    "order_of",
    "pages",
    "pattern_operation",
    "readable",
    "rows_of",
    "spmv_operation",
    "staged_for_device",
    "staged_for_host",
    "stream_handle",
    "upload",
    "warn_of_assignment",
    "why_device_cannot_compile",
    "why_host_cannot_compile",
    "wide_type",
    "with_generated_code",
    "writable",
]
