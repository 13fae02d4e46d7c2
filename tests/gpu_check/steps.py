"""The steps, in order of value: whether the kernels are right, the main figures, the tests, and the gates."""

import os
import shutil
import sys

from tests.gpu_check.runner import Step

PYTEST = (
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "--show-capture=stdout",
    "-p",
    "no:cacheprovider",
)
PYKERNELS = (sys.executable, "-m", "pykernels")
BUILD = Step("build", 600, (sys.executable, "-m", "tests.gpu_check.build"))


def _tests(name: str, *arguments: str, hopper: str = "0") -> Step:
    return Step(name, 150, (*PYTEST, "-m", "gpu and not large", *arguments), hopper=hopper)


def _hopper_tests(name: str, *arguments: str) -> Step:
    return _tests(f"hopper-{name}", *arguments, hopper="1")


def _gates(name: str, seconds: float, *tests: str, is_optional: bool = False) -> list[Step]:
    """They use the kernels that a user gets, and have the card to themselves."""
    chosen = (f"benchmarks/gpu/test_gpu_gates.py::test_{test}" for test in tests)
    return [Step(f"time-{name}", seconds, (*PYTEST, "--benchmark-quiet", *chosen), is_optional)]


def _sanitizer(tool: str, is_hopper: bool) -> Step:
    homes = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"]
    folders = os.pathsep.join([os.environ["PATH"], *(f"{home}/bin" for home in homes if home)])
    program = shutil.which("compute-sanitizer", path=folders) or "compute-sanitizer"
    options = ("--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no")
    cases = ("tests/cuda/test_kernels.py", "-k", f"test_small_case and {'' if is_hopper else 'not '}hopper")
    name = f"hopper-{tool}" if is_hopper else tool
    return Step(name, 150, (program, *options, *PYTEST, *cases), hopper=str(int(is_hopper)))


def stages(is_rehearsal: bool = False) -> list[list[Step]]:
    """The steps of one stage run together. Only those named `hopper-` run a Hopper kernel unchecked."""
    own_steps = {name: f"tests/cuda/test_{name}.py" for name in ("cudnn", "libraries", "processes", "tuning")}
    hopper, training = "tests/cuda/test_hopper.py", "tests/cuda/test_training.py"
    programs, importing = "tests/scheduler/test_random_programs.py", "tests/scheduler/frontends"
    conversion = "tests/scheduler/conversion"
    tools = () if is_rehearsal else ("racecheck", "memcheck", "synccheck")
    large = [] if is_rehearsal else [_tests("large", "-m", "gpu and large", "tests/test_known_faults.py")]

    def without(*paths: str) -> list[str]:
        return [f"--ignore={path}" for path in paths]

    def convolutions(*ops: str) -> list[str]:
        return [f"convolution[conv2d{op}]" for op in ops]

    def attention(dtype: str) -> list[str]:
        return [f"attention[{dtype}-{way}]" for way in ("forward", "gradient")]

    return [
        [Step("selftest", 150, (*PYKERNELS, "selftest", "--only", "others"))],
        [Step("hopper-selftest", 90, (*PYKERNELS, "selftest", "--only", "hopper"))],
        _gates("first", 60, "first_figures"),
        _gates("resnet", 90, "resnet"),
        [
            *(_sanitizer(tool, is_hopper) for tool in tools[:1] for is_hopper in (False, True)),
            _tests("plans", "tests/scheduler", *without(programs, importing, conversion)),
            _tests("models", importing, conversion, "tests/test_examples.py", "tests/test_docs.py"),
            _tests("random-programs", programs, "tests/random_modules"),
            *large,
            _tests(
                "eager-calls",
                "tests/pykernels",
                "tests/test_known_faults.py",
                "tests/test_load.py",
                "tests/test_winograd.py",
            ),
            _tests("errors", *(f"tests/test_{name}.py" for name in ("assignment", "errors", "exit"))),
            _tests("kernels", "tests/cuda", *without(hopper, *own_steps.values())),
            *(_tests(name, path) for name, path in own_steps.items()),
            _hopper_tests("kernels", hopper, "tests/cuda/test_kernels.py", own_steps["tuning"]),
            _hopper_tests("eager-calls", "tests/pykernels/test_matmul.py", "tests/pykernels/test_conv.py"),
            _tests("hopper-training", training, conversion, hopper=""),
            *(_sanitizer(tool, is_hopper) for tool in tools[1:] for is_hopper in (False, True)),
        ],
        _gates("matmul", 90, "matmul[bfloat16]", "few_rows", "matmul[float32]"),
        _gates("data-gradient", 60, *convolutions("_backward_data-1")),
        _gates("spmv-and-calls", 60, "spmv", "small_call", "digits"),
        _gates("addto", 90, "addto"),
        _gates("torch-compile", 180, "compiled_resnet", is_optional=True),
        _gates("attention", 45, *attention("bfloat16"), is_optional=True),
        _gates("gpt2", 60, "gpt2", is_optional=True),
        _gates(
            "convolutions",
            150,
            *convolutions("-0", "_backward_filter-0", "_backward_data-0", "-1", "_backward_filter-1"),
            is_optional=True,
        ),
        _gates("without-hopper", 60, "without_hopper", is_optional=True),
        _gates("other-types", 90, "matmul[float16]", "matmul[tf32]", "matmul[float64]", is_optional=True),
        _gates("float32-attention", 60, *attention("float32"), is_optional=True),
    ]
