"""Faults that users have met in other libraries, each through an eager call and through a plan.

Those that need streams, contexts, forks, tuning or files are beside the other tests of their subject.
"""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import scheduler
from tests.support.arrays import wide

A, B = [[1, 2], [3, 4]], [[5, 6], [7, 8]]
PRODUCT = [[19, 22], [43, 50]]
SPARSE_FORMS = [{"specialize": False}, {"specialize": "auto"}, {"specialize": True}, {"threshold": 2}]


class Eager:
    def __init__(self, backend):
        self.backend, self.kernels = backend, backend

    def array(self, values, dtype="float32"):
        return np.array(values, dtype)

    def read(self, array):
        return wide(array)


class Planned:
    """Arrays are state, so that no pass works a result out at compile time."""

    def __init__(self, backend):
        self.backend, self.kernels = backend, scheduler.Program()

    def array(self, values, dtype="float32"):
        return self.kernels.state(str(len(self.kernels._editor.named)), np.array(values, dtype))

    def read(self, view):
        self.kernels.output(name := str(len(self.kernels._editor.outputs)), view)
        return wide(np.asarray(scheduler.run(self.backend.compile(self.kernels))[name]))


@pytest.fixture(params=[Eager, Planned])
def way(request, backend):
    return request.param(backend)


def row(way, values):
    return way.array([[[values]]])


def assert_holds(way, array, expected):
    np.testing.assert_array_equal(way.read(array).squeeze(), np.squeeze(expected))


def test_a_product_written_over_an_operand(way):
    a, b = way.array(A), way.array(B)
    assert_holds(way, way.kernels.matmul(a, b, b), PRODUCT)
    assert_holds(way, way.kernels.matmul(a, a, a.T), [[7, 10], [15, 22]])


def test_adding_a_matrixs_own_transpose(way):
    a = way.array(A)
    assert_holds(way, way.kernels.matmul(a.T, way.array(np.eye(2)), a, beta=1), [[2, 5], [5, 8]])


def test_an_out_of_one_cell_is_refused(backend):
    out = np.lib.stride_tricks.as_strided(np.full(1, 9.0), (2,), (0,))
    p = scheduler.Program()
    p.output("y", p.state("a", np.array(A, float)) @ np.ones(2))
    with pytest.raises(ValueError, match="overlaps itself"):
        backend.matmul(np.array(A, float), np.ones(2), out)
    with pytest.raises(ValueError, match="overlaps itself"):
        scheduler.run(backend.compile(p), outputs={"y": out})
    assert out[0] == 9


def test_a_beta_of_zero_never_reads_out(way):
    out = way.array(np.full((2, 2), np.nan))
    assert_holds(way, way.kernels.matmul(way.array(A), way.array(B), out, alpha=2), 2 * np.array(PRODUCT))
    for form in SPARSE_FORMS:
        matrix, out = way.backend.sparse([[1, 2], [0, 0]], dtype="float32", **form), way.array([np.nan] * 2)
        assert_holds(way, way.kernels.spmv(matrix, way.array([3, 4]), out), [11, 0])


@pytest.mark.parametrize("beta", [0, 2])
def test_an_inner_size_of_zero(way, beta):
    a, b, out = (way.array(np.full(shape, 7)) for shape in ((3, 2, 0), (3, 0, 2), (3, 2, 2)))
    assert_holds(way, way.kernels.matmul(a, b, out, beta=beta), np.full((3, 2, 2), 7 * beta))


def test_a_reversed_image(way):
    assert_holds(way, way.kernels.conv2d(row(way, [1, 2, 3, 4])[..., ::-1], row(way, [1, 10])), [34, 23, 12])


def test_a_broadcast_operand(backend):
    u, v = np.broadcast_to(1.0, (2, 1)), np.array([[3.0, 4]])
    p = scheduler.Program()
    p.output("y", p.input("u", (2, 1), float) @ v)
    for found in (backend.matmul(u, v), scheduler.run(backend.compile(p), {"u": u})["y"]):
        np.testing.assert_array_equal(found, [[3, 4], [3, 4]])


@pytest.mark.parametrize(("width", "columns"), [(4, slice(0, 4, 2)), (3, slice(2))])
def test_an_out_with_gaps(way, width, columns):
    expected = np.full((2, width), -1)
    whole = way.array(expected)
    way.kernels.matmul(way.array(A), way.array(B), whole[:, columns])
    expected[:, columns] = PRODUCT
    assert_holds(way, whole, expected)


@pytest.mark.parametrize("shift", [0, 1])
def test_float16_of_odd_sizes_and_addresses(way, shift):
    def placed(shape):
        count = np.prod(shape)
        return way.array(np.arange(1 - shift, count + 1), "float16")[shift:].reshape(shape)

    assert_holds(
        way, way.kernels.matmul(placed((2, 3)), placed((3, 2)), placed((2, 2))), [[22, 28], [49, 64]]
    )


def test_more_batches_than_a_grid_is_high(way):
    a, x = (way.array(np.ones((65536, 2, columns))) for columns in (2, 1))
    assert (way.read(way.kernels.matmul(a, x)) == 2).all()


def test_more_pixels_than_a_grid_is_high(way):
    x, w = (way.array(np.ones((1, 1, side, side))) for side in (256, 3))
    taps_inside = [2, *[3] * 254, 2]
    assert_holds(way, way.kernels.conv2d(x, w, padding=1), np.outer(taps_inside, taps_inside))


def test_a_data_gradient_with_stride_and_dilation(way):
    dy, w, options = (
        row(way, [1, 2, 3]),
        row(way, [1, 10, 100]),
        {"stride": 2, "padding": (0, 2), "dilation": 2},
    )
    dx = way.kernels.conv2d_backward_data(dy, w, input_shape=(1, 1, 1, 5), **options)
    assert_holds(way, dx, [12, 0, 123, 0, 230])


def test_a_data_gradient_of_pixels_that_no_window_reached(way):
    dx = way.kernels.conv2d_backward_data(
        row(way, [1, 2]), row(way, [1, 2, 3]), row(way, [np.nan] * 6), stride=2
    )
    assert_holds(way, dx, [1, 2, 5, 4, 6, 0])


def test_the_first_call_with_a_beta_is_as_the_second(way):
    for _ in range(2):
        assert_holds(way, way.kernels.conv2d(row(way, [3]), row(way, [2]), row(way, [5]), beta=1), [11])


def test_tuning_leaves_what_beta_scales_alone(device):
    p = scheduler.Program()
    a, b, c, y = (
        p.state(str(values), np.array(values, np.float32)) for values in (A, B, [[1, 1]] * 2, [[[[5]]]])
    )
    p.output("c", p.matmul(a, b, c, beta=2))
    p.output("y", p.conv2d(a[1:, :1, None, None], a[:1, 1:, None, None], y, beta=1))
    results = scheduler.run(device.compile(p, tune=True))
    np.testing.assert_array_equal(results["c"], [[21, 24], [45, 52]])
    assert np.asarray(results["y"]) == 11


@pytest.mark.parametrize("form", SPARSE_FORMS)
def test_sparse_entries_count_as_scipys_do(way, form):
    def times(data, columns, starts, x):
        matrix = way.backend.from_csr(np.array(data, np.float32), columns, starts, (2, len(x)), **form)
        return way.kernels.spmv(matrix, way.array(x))

    assert_holds(way, times([1, 2, 3, 4], [2, 0, 2, 1], [0, 3, 4], [1, 10, 100]), [402, 40])
    assert_holds(way, times([0, 1, 1], [0, 1, 1], [0, 2, 3], [np.inf, 2]), [np.nan, 2])
    for column in (3, -1):
        with pytest.raises(ValueError, match=f"is {column}, outside"):
            times([1, 1], [column, 0], [0, 1, 2], [1, 1, 1])


@pytest.mark.parametrize("form", SPARSE_FORMS)
def test_editing_the_source_of_a_matrix_changes_nothing(way, form):
    source = scipy.sparse.csr_array(np.array(A, np.float32))
    matrix = way.backend.sparse(source, **form)
    for _ in range(2):
        assert_holds(way, way.kernels.spmv(matrix, way.array([1, 1])), [3, 7])
        source.data[0] = 10


def test_processes_that_generate_code_at_once_share_no_file(device, tmp_path):
    script = f"""if True:
        import numpy as np, pykernels as pk
        x = np.ones(2) if {device.device == "cpu"} else pk.to_device(np.ones(2))
        print(np.asarray(pk.SparseMatrix({A}, dtype=float, device={device.device!r}, specialize=True) @ x))
    """
    command = [
        "env",
        f"HOME={tmp_path}",
        f"XDG_CACHE_HOME={tmp_path}",
        "CUDA_CACHE_DISABLE=1",
        sys.executable,
    ]
    workers = [
        subprocess.Popen([*command, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(8)
    ]
    assert [worker.communicate()[0] for worker in workers] == ["[3. 7.]\n"] * 8
    assert not list(tmp_path.iterdir())


def test_a_shifted_update_reads_the_old_values(way):
    x = way.array(np.zeros((4, 1)))
    way.kernels.matmul(x[:3], way.array([[1]]), x[1:], bias=way.array([1]))
    assert_holds(way, x, [0, 1, 1, 1])


def test_elementwise_updates_in_a_plan_read_the_old_values(backend):
    way = Planned(backend)
    a, x = way.array(A), way.array(np.zeros(4))
    a += a.T
    x[1:] = 1 + x[:3]
    assert_holds(way, a, [[2, 5], [5, 8]])
    assert_holds(way, x, [0, 1, 1, 1])


@pytest.mark.parametrize("disable", [(), ("simplify", "fuse", "addto")])
def test_a_result_that_nothing_reads_frees_its_memory_once(backend, disable):
    p = scheduler.Program()
    a, b = p.state("a", np.array(A, float)), p.state("b", np.array(B, float))
    p.matmul(a, a)
    p.output("y", a @ b - b @ a)
    np.testing.assert_array_equal(
        scheduler.run(backend.compile(p, disable=disable))["y"], [[-4, -12], [12, 4]]
    )


def test_a_float16_sum_keeps_growing_and_is_scaled_before_it_is_rounded(way):
    ones, large = way.array(np.ones(4096), "float16"), way.array([256, 256], "float16")
    assert_holds(way, way.kernels.matmul(ones, ones), 4096)
    assert_holds(way, way.kernels.matmul(large, large, alpha=0.25), 32768)


@pytest.mark.large
@pytest.mark.parametrize("make_way", [Eager, Planned])
def test_an_output_of_more_than_two_to_the_31_elements(device, make_way):
    """Rows and columns differ, so that an element in the wrong place shows."""
    way, rows, columns = make_way(device), np.arange(65537) % 31 + 1, np.arange(32768) % 29 + 1
    y = way.kernels.matmul(way.array(rows[:, None], "float16"), way.array(columns[None], "float16"))
    if make_way is Planned:
        y += way.array(1, "float16")
        way.kernels.output("y", y)
        way.kernels.output("sums", way.kernels.max(y, 0))
        y, largest = map(np.asarray, scheduler.run(device.compile(way.kernels)).values())
        np.testing.assert_array_equal(largest, 31 * columns + 1)
    for first in range(31):
        assert (y[first::31] == ((first + 1) * columns + (make_way is Planned)).astype(np.float16)).all()
