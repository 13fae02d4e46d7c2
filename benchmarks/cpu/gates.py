"""What each row aims at, and what it must not fall under."""

from typing import NamedTuple

from benchmarks.contest import geometric_mean


class Bar(NamedTuple):
    mean: float  # Geometric.
    least: float = 0


class Gate(NamedTuple):
    title: str
    target: Bar
    # What has been reached, less the machine's noise, where that is far from the target.
    floor: Bar | None = None

    def faults(self, ratios: dict[str, float]) -> list[str]:
        floor = self.floor or self.target
        found = [
            f"{self.title}: {name} is {ratio:.2f}, under {floor.least}"
            for name, ratio in ratios.items()
            if ratio < floor.least
        ]
        if (mean := geometric_mean(ratios.values())) < floor.mean:
            found.append(f"{self.title}: the geometric mean is {mean:.2f}, under {floor.mean}")
        return found

    def summary(self, ratios: dict[str, float]) -> str:
        worst, best, mean = (
            min(ratios, key=ratios.get),
            max(ratios, key=ratios.get),
            geometric_mean(ratios.values()),
        )
        is_met = mean >= self.target.mean and ratios[worst] >= self.target.least
        return (
            f"{self.title}: {mean:.2f} over {len(ratios)}, from {ratios[worst]:.2f} ({worst}) to "
            f"{ratios[best]:.2f} ({best}); the target {tuple(self.target)} is {'met' if is_met else 'MISSED'}"
        )


MATMUL = Gate("matmul", Bar(1.15, 0.95), Bar(1.15, 0.92))
THIN_MATMUL = Gate("thin matmul", Bar(1.3, 0.95), Bar(1.15, 0.92))
CONVOLUTIONS = {
    ("conv2d", 0): Gate("conv2d", Bar(1.0, 0.85), Bar(1.0, 0.7)),
    ("conv2d", 1): Gate("conv2d, beta=1", Bar(1.0, 0.85), Bar(1.0, 0.7)),
    ("conv2d_backward_data", 0): Gate("data gradient", Bar(1.0, 0.85), Bar(1.0, 0.7)),
    ("conv2d_backward_data", 1): Gate("data gradient, beta=1", Bar(1.1, 0.9), Bar(1.1, 0.7)),
    ("conv2d_backward_filter", 0): Gate("filter gradient", Bar(1.0, 0.85), Bar(1.0, 0.7)),
    ("conv2d_backward_filter", 1): Gate("filter gradient, beta=1", Bar(1.0, 0.85), Bar(1.0, 0.7)),
}
FEW_CHANNELS = Gate("filter gradients of few channels", Bar(1.0, 1.0), Bar(1.08, 0.92))
ONE_CHANNEL = Gate("convolutions of one channel", Bar(1.0, 1.0), Bar(1.5, 0.7))
SPMV = Gate("spmv", Bar(1.5, 1.0))
UNSTRUCTURED_SPMV = Gate("unstructured spmv, 1 to 64 vectors", Bar(1.25, 1.0))
ONE_CALL = Gate("one 8x8 call", Bar(1.0))

# Their targets are on the mean. The bar for each case only catches one that has fallen off its fast path.
SIXTEEN_BITS = Gate("16-bit products", Bar(0.9, 0.45))
INT8_WITH_VNNI = Gate("int8 matmul", Bar(2.0, 0.45))
INT8 = Gate("other int8 products", Bar(1.0, 0.45))

# These compare with something other than the fastest peer.
AVX2 = Gate("AVX2 matmul against OpenBLAS's Haswell kernels", Bar(0.95, 0.95), Bar(1.1, 0.85))
FMA_PEAK = Gate("large matmul's share of the FMA peak", Bar(0.9, 0.9), Bar(0.73, 0.65))
COPY_BANDWIDTH = Gate("a large band's share of copy bandwidth", Bar(0.85, 0.85), Bar(0.65, 0.65))
BETA = Gate("beta=1 against beta=0 on 3x3 layers", Bar(0.952, 0.952), Bar(0.952, 0.85))
BUSY_CORE = Gate("two threads against one, beside a busy process", Bar(1.0, 1.0), Bar(0.95, 0.6))

ELEMENTWISE_IN_CACHE = Gate("elementwise work in cache", Bar(1.0, 1.0), Bar(1.7, 1.0))
ELEMENTWISE_OUT_OF_CACHE = Gate("elementwise work out of cache", Bar(1.0, 1.0), Bar(1.7, 1.0))
ELEMENTWISE_BANDWIDTH = Gate("elementwise work's share of copy bandwidth", Bar(0.8, 0.8), Bar(1.0, 0.8))
OTHER_CHAINS = Gate("other functions and chains", Bar(1.0, 1.0), Bar(1.8, 1.0))
WAVE = Gate("wave stencil", Bar(0.9, 0.9), Bar(1.05, 0.9))
SOLVER = Gate("conjugate gradients against Numba", Bar(1.0, 1.0), Bar(1.4, 1.0))
GIVEN_VALUES = Gate("spmv with values= against plain compressed rows", Bar(0.9, 0.9))
NEWTON = Gate("Newton's method against Numba", Bar(1.0, 1.0))
