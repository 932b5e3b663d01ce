"""Measures the peak memory of `ipuverify model` on random checkpoints of Llama-7B's width.

    python benchmarks/model.py [--layers 2 8] [--tokens 16] [--shards 4] [--folder DIR]

It ends with 1 unless every run verifies, stays under 5 GB, and takes no more with more layers. The
files take 0.4 GB a layer and 0.5 GB besides, in a temporary folder under `--folder`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

MOST_MEMORY = 5e9
# Two runs of one checkpoint differ by about this share. One more layer in memory would be 20%.
SAME_MEMORY = 0.02
WIDTHS = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}


def write_checkpoint(folder: Path, layers: int, shared: Path) -> None:
    """A file for each tensor, which checkpoints of different depths share."""
    config = transformers.LlamaConfig(num_hidden_layers=layers, **WIDTHS)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shaped = transformers.LlamaForCausalLM(config).state_dict()
    files = {key: f"{key}.safetensors" for key in shaped}
    for key, name in files.items():
        if not (shared / name).exists():
            mean = 1.0 if shaped[key].ndim == 1 else 0.0
            weight = torch.empty(shaped[key].shape).normal_(mean, 0.02).half()
            safetensors.torch.save_file({key: weight}, shared / name)
        (folder / name).hardlink_to(shared / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def measure(folder: Path, tokens: int, shards: int) -> tuple[int, float, float]:
    """The command's status, its peak resident memory in bytes, and its CPU seconds."""
    ids = ",".join(str(100 + 37 * i) for i in range(tokens))
    command = [sys.executable, "-m", "ipuverify", "model", str(folder), "--token-ids", ids]
    process = subprocess.Popen([*command, "--shards", str(shards), "--out", str(folder / "run")])
    _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return os.waitstatus_to_exitcode(status), peak, usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    results = {}
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        for layers in sorted(set(args.layers)):
            folder = Path(scratch, f"{layers}-layers")
            write_checkpoint(folder, layers, Path(scratch))
            results[layers] = measure(folder, args.tokens, args.shards)
    print("layers  status  peak memory  CPU time")
    for layers, (status, peak, seconds) in results.items():
        print(f"{layers:6}  {status:6}  {peak / 1e9:8.2f} GB  {seconds:6.0f} s")
    statuses, peaks, _ = zip(*results.values(), strict=True)
    met = not any(statuses) and max(peaks) < min(MOST_MEMORY, peaks[0] * (1 + SAME_MEMORY))
    print("met" if met else "NOT met")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
