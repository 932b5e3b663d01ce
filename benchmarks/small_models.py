"""False alarms at depth: torch's own run of small random transformers models, against itself.

python benchmarks/small_models.py [--runs 300] [--seed 0] [--verbose]

Each run draws a family, a dtype, 1 to 12 layers, the sizes, the scale of the weights, eager or
fused attention, and a prompt. Every result is correct, so every `fail` is a false alarm.
"""

import argparse
import random
import statistics
import sys
from collections import Counter, defaultdict

import torch
import transformers

from ipuverify import compare

FAMILIES = "llama mistral qwen2 qwen3 gemma gpt2 gpt_neox gptj opt phi bloom bert t5".split()
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
EAGER_ONLY = ("gptj", "bloom", "t5")
VOCABULARY = 96


def draw_model(rng, family, layers):
    heads, head = rng.choice([2, 4]), rng.choice([8, 16, 32])
    hidden, scale = heads * head, rng.choice([0.02, 0.05, 0.1])
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    if family == "t5":
        sizes = {"d_model": hidden, "d_kv": head, "d_ff": 2 * hidden, "num_heads": heads}
        sizes["num_layers"] = layers
    elif family == "gptj":
        sizes["rotary_dim"] = head // 2
    elif family == "opt":
        sizes |= {"ffn_dim": 2 * hidden, "word_embed_proj_dim": hidden, "init_std": scale}
    elif family not in ("gpt2", "bloom"):
        sizes["intermediate_size"] = rng.choice([2, 3]) * hidden
    if family in ("llama", "mistral", "qwen2", "qwen3", "gemma"):
        sizes |= {"num_key_value_heads": rng.choice([1, heads]), "head_dim": head}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, initializer_range=scale, use_cache=False, **sizes
    )
    attention = "eager" if family in EAGER_ONLY else rng.choice(["eager", "sdpa"])
    if family == "t5":
        return transformers.T5EncoderModel(config).eval(), attention
    kind = transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM
    return kind.from_config(config, attn_implementation=attention).eval(), attention


def one_run(seed, number):
    rng = random.Random(f"{seed} {number}")
    torch.manual_seed(rng.randrange(2**32))
    family, dtype = FAMILIES[number % len(FAMILIES)], DTYPES[number % len(DTYPES)]
    layers = rng.randint(1, 12)
    model, attention = draw_model(rng, family, layers)
    ids = torch.randint(VOCABULARY, (rng.choice([1, 1, 2]), rng.randint(1, 24)))
    model.to(dtype)

    def reference(ids):
        return model(ids)[0]

    label = f"{family}, {layers} layers, {attention}, {tuple(ids.shape)} tokens"
    return str(dtype).removeprefix("torch."), label, compare(reference(ids), reference, ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every run")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    verdicts = defaultdict(list)
    for number in range(options.runs):
        with torch.no_grad():
            dtype, label, verdict = one_run(options.seed, number)
        verdicts[dtype].append(verdict)
        if options.verbose or verdict.status == "fail":
            print(f"{number}: {dtype} {label}: RMS {verdict.rms:.2f}; {verdict}", flush=True)
    print("| dtype | Runs | False alarms | No verdict | Largest share | Median sharpness |")
    print("|---|--:|--:|--:|--:|--:|")
    for dtype, found in verdicts.items():
        counts = Counter(verdict.status for verdict in found)
        sharpness = statistics.median([each.sharpness for each in found if each.ok] or [0])
        print(
            f"| {dtype} | {len(found)} | {counts['fail']} "
            f"| {counts['inconclusive'] + counts['overflow']} "
            f"| {max(each.used for each in found):.0%} | {sharpness:.1e} |"
        )
    return any(each.status == "fail" for found in verdicts.values() for each in found)


if __name__ == "__main__":
    sys.exit(main())
