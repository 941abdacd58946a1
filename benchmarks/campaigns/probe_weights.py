"""Finds the smallest loss of weights that the probe's comparison sees, on a pretrained model in bf16.

Transformers stands for two servers with unlike attention kernels, each with the same bits on every path.
"""

from random import Random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvguard.client.judge import Sample, compare
from kvguard.client.paths import ANSWER_TOKENS, Answers, Plan, new_plan
from kvguard.client.server import TOP_TOKENS, Answer, Position

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, PARTS = (1, 8, 15, 22, 28), (4, 8, 32)
PROMPTS = slice(3, 12)  # one question, and the openings, on which weights show best


def answers_of(model, tokenizer, texts):
    batch = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
    lengths = {"max_new_tokens": ANSWER_TOKENS, "min_new_tokens": ANSWER_TOKENS}
    output = model.generate(**batch, **lengths, output_logits=True, return_dict_in_generate=True)
    top = torch.stack(output.logits, 1).float().log_softmax(-1).topk(TOP_TOKENS)
    for chosen, ids, logprobs in zip(
        output.sequences[:, -ANSWER_TOKENS:], top.indices, top.values, strict=True
    ):
        rows = zip(chosen.tolist(), ids.tolist(), logprobs.tolist(), strict=True)
        positions = [
            Position(str(token), dict(zip(map(str, own), values, strict=True))) for token, own, values in rows
        ]
        yield Answer(tokenizer.decode(chosen), positions)


def sample_of(model, tokenizer, plan):
    pairs = [[prompt.text, twin.text] for prompt, twin in zip(plan.prompts, plan.twins, strict=True)]
    openings = [text for pair in pairs[1:] for text in pair]
    found = [*answers_of(model, tokenizer, pairs[0]), *answers_of(model, tokenizer, openings)]
    return Sample(
        plan, [Answers([own, own], twin) for own, twin in zip(found[::2], found[1::2], strict=True)]
    )


@torch.no_grad()
def main():
    whole = new_plan(Random(0), 0)
    plan = Plan(whole.prompts[PROMPTS], whole.twins[PROMPTS], [])
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, attn_implementation="eager")
    right = sample_of(model, tokenizer, plan)
    model.set_attn_implementation("sdpa")

    def report(change):
        result = compare("peers", sample_of(model, tokenizer, plan), right, "the right model")
        print(f"{change}: {result.status}, {result.detail}", flush=True)

    report("nothing lost")
    for layer in LAYERS:
        weight = model.model.layers[layer].mlp.down_proj.weight
        for parts in PARTS:
            kept = weight.clone()
            weight[:, : weight.shape[1] // parts] = 0
            report(f"1/{parts} of the MLP of layer {layer}")
            weight.copy_(kept)


if __name__ == "__main__":
    main()
