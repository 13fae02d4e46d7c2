"""Generates text with a stock language model from Hugging Face, and a static cache.

    python examples/generate_text.py "The meaning of life is" --tokens 30

One plan reads the prompt, and another adds a token at a time. The two share the weights and the cache.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, StaticLayer

import scheduler


class Generator:
    """For prompts of one length. `capacity` is the most tokens that a prompt and its sequel may have."""

    def __init__(self, model: Any, prompt_length: int, capacity: int, device: str = "cpu") -> None:
        # This is a StaticCache that also suits a model with a sliding window.
        cache = Cache(layers=[StaticLayer(capacity) for _ in range(model.config.num_hidden_layers)])

        def program(length: int) -> scheduler.Program:
            ids = torch.zeros(1, length, dtype=torch.int64)
            kwargs = {"input_ids": ids, "cache": cache, "logits_to_keep": 1}
            return scheduler.from_torch(model.eval(), kwargs=kwargs, outputs=["logits"])

        # The first plan chooses how the weights are packed, which matters most for a token.
        self.for_token = scheduler.compile(program(1), device)
        self.for_prompt = scheduler.compile(program(prompt_length), device, share_state=self.for_token)

    def generate(self, prompt: list[int], count: int, end: int | None = None) -> Iterator[int]:
        """The likeliest token each time, until there are `count` or one is `end`."""
        for name in self.for_prompt.state:  # This empties the cache.
            self.for_prompt.state[name] = 0
        plan, ids = self.for_prompt, prompt
        for _ in range(count):
            token = int(scheduler.run(plan, {"input_ids": torch.tensor([ids])})["logits"].argmax())
            yield token
            if token == end:
                return
            plan, ids = self.for_token, [token]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="The meaning of life is")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if not (prompt := tokenizer(options.prompt)["input_ids"]):
        parser.error("the prompt is empty")
    generator = Generator(model, len(prompt), len(prompt) + options.tokens, options.device)
    print(tokenizer.decode([*prompt, *generator.generate(prompt, options.tokens, tokenizer.eos_token_id)]))


if __name__ == "__main__":
    main()
