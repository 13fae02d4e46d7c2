"""Stock transformers against the runtimes that people serve them with, and against PyTorch in training."""

import pytest

from benchmarks.contest import ratios_of
from benchmarks.cpu import language_cases
from benchmarks.cpu.gates import Bar, Gate

MINILM = Gate("MiniLM inference", Bar(1.05, 1.05))
TOKENS = {
    "float32": Gate("a GPT-2 token", Bar(1.0, 1.0), Bar(1.05, 1.0)),
    "bfloat16": Gate("a GPT-2 token, bfloat16 weights", Bar(1.6, 1.6), Bar(1.9, 1.6)),
}
STEPS = {
    (4, 512, True): Gate("GPT-2's AdamW step", Bar(1.2, 1.2), Bar(1.4, 1.4)),
    (4, 512, False): Gate("the same without dropout", Bar(1.2, 1.2)),
    (2, 256, True): Gate("a short step", Bar(1.2, 1.2)),
}
STEP_ROUNDS = 3


def test_minilm(hold, measure, small):
    cases = (language_cases.minilm(*size, small) for size in ([(2, 6)] if small else [(1, 32), (8, 128)]))
    hold(MINILM, lambda: ratios_of(measure(MINILM.title, cases, "fma")), is_charted=True)


@pytest.mark.parametrize("dtype", TOKENS)
def test_a_token(dtype, hold, measure, small):
    if small and dtype == "float32":
        pytest.skip("one is enough to check the script")
    cases = language_cases.gpt2_tokens([8] if small else [129, 1024, 8192], dtype, small)
    hold(TOKENS[dtype], lambda: ratios_of(measure(TOKENS[dtype].title, cases, "copy")))


@pytest.mark.parametrize(("batch", "length", "has_dropout"), STEPS)
def test_a_step(batch, length, has_dropout, hold, measure, report, small):
    if small and has_dropout:
        pytest.skip("one is enough to check the script")
    gate = STEPS[batch, length, has_dropout]
    case, plan = language_cases.gpt2_step(*(2, 6) if small else (batch, length), has_dropout, small)
    if not small:
        shapes = {view.buffer.shape: view.buffer.size for command in plan.commands for view in command.outs}
        vocabulary, width = plan.state["transformer.wte.weight"].shape
        of_logits = max(size for shape, size in shapes.items() if vocabulary in shape and width not in shape)
        report.append(
            f"{case.name}: {plan.memory.total / 2**20:.0f} MiB, {of_logits // vocabulary} rows of logits"
        )
        assert not [shape for shape in shapes if shape[-2:] == (length, length)]
        assert of_logits < batch * (length - 1) * vocabulary or length < 512
    hold(gate, lambda: ratios_of(measure(gate.title, [case], "fma", STEP_ROUNDS)))
