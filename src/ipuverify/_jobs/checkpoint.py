"""Opens a Llama-style checkpoint, and hands out each MLP and norm with the input that it got."""

import contextlib
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ipuverify._errors import UsageError

ARCHITECTURES = ("llama", "mistral", "qwen2")
LONGEST_PROMPT = 2048
_NAMES = {"input_layernorm": "input norm", "post_attention_layernorm": "mlp norm", "mlp": "mlp"}


@dataclass(frozen=True)
class Part:
    """`layer` is None for the final norm. `tensors` are the reference's operands, in float32."""

    layer: int | None
    name: str
    tensors: dict[str, torch.Tensor]


@contextlib.contextmanager
def _reading(name: str, what: str) -> Iterator[None]:
    """transformers has no one exception for a missing or damaged file."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        reason = textwrap.shorten(str(error), 240, placeholder=" ...") or type(error).__name__
        raise UsageError(f"cannot read the {what} of {name}: {reason}") from error


def read_config(name: str) -> Any:
    path = Path(name)
    if path.exists() and not (path / "config.json").is_file():
        raise UsageError(f"{name} is not a checkpoint's folder: it has no config.json")
    if not path.exists() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise UsageError(f"there is no folder {name}")
    with _reading(name, "configuration"):
        kind = transformers.PretrainedConfig.get_config_dict(name)[0].get("model_type")
    if kind not in ARCHITECTURES:
        raise UsageError(f"{name} is a {kind} model; supported are {', '.join(ARCHITECTURES)}")
    with _reading(name, "configuration"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.hidden_act not in ("silu", "swish") or getattr(config, "mlp_bias", False):
        raise UsageError(f"the MLP of {name} is not a gated SiLU without biases")
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{name} is quantised; use the floating-point checkpoint")
    return config


def tokenize(name: str, config: Any, prompt: str) -> torch.Tensor:
    if not prompt.strip():
        raise UsageError("the prompt is empty")
    with _reading(name, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
    if not tokens.numel() or tokens.max() >= config.vocab_size:
        raise UsageError(f"the tokenizer of {name} is missing, or belongs to another model")
    if tokens.numel() > LONGEST_PROMPT:
        raise UsageError(f"the prompt has {tokens.numel()} tokens; the limit is {LONGEST_PROMPT}")
    return tokens


def model_bytes(config: Any) -> int:
    """The weights as they are stored, and one layer in float32."""
    with _reading(config.name_or_path, "configuration"), torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    layer = sum(weight.numel() for weight in model.layers[:1].parameters())
    return sum(weight.nbytes for weight in model.parameters()) + 4 * layer


def load_model(name: str) -> Any:
    with _reading(name, "weights"):
        model, info = transformers.AutoModel.from_pretrained(
            name,
            dtype="auto",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # transformers would fill these with random numbers.
    for key in sorted(info["missing_keys"]):
        raise UsageError(f"{name} is damaged: it lacks {key}")
    for key, *_ in sorted(info["mismatched_keys"]):
        raise UsageError(f"{name} is damaged: {key} has not the shape that config.json gives it")
    for key in sorted(info["unexpected_keys"]):
        if re.search(r"\blayers\.\d+\.(mlp|\w+_layernorm)\.", key):
            raise UsageError(f"{name} is damaged: config.json has no place for {key}")
    for key, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise UsageError(f"{name} is damaged: {key} holds NaN or infinity")
    return model.eval()


def visit_parts(model: Any, tokens: torch.Tensor, visit: Callable[[Part], None]) -> None:
    """Runs the prompt in float32. Only one layer is widened at a time, to spare memory."""
    stored = model.dtype

    def watch(module: Any, layer: int | None, name: str) -> None:
        def hook(module: Any, inputs: tuple[torch.Tensor]) -> None:
            weights = {
                key.removesuffix("_proj.weight").replace("weight", "gain"): weight.detach()
                for key, weight in module.named_parameters()
            }
            visit(Part(layer, name, {"x": inputs[0][0], **weights}))

        module.register_forward_pre_hook(hook)

    def convert(dtype: torch.dtype) -> Callable[..., None]:
        def hook(module: Any, *_: Any) -> None:
            module.to(dtype)

        return hook

    for index, layer in enumerate(model.layers):
        layer.register_forward_pre_hook(convert(torch.float32))
        layer.register_forward_hook(convert(stored))
        for attribute, name in _NAMES.items():
            watch(getattr(layer, attribute), index, name)
    watch(model.norm.float(), None, "final norm")
    with torch.no_grad():
        model(inputs_embeds=model.embed_tokens(tokens).float(), use_cache=False)
