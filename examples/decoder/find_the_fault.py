"""Runs the popxl decoder on the emulator, and says where it leaves the torch one, if it does."""

from torch_decoder import example

import ipuverify

model, tokens = example()
weights = {name: weight.numpy() for name, weight in model.state_dict().items()}

with ipuverify.capture() as captured:
    from ipu_decoder import next_logits

    next_logits(model.sizes, weights, tokens)

found = ipuverify.locate(captured, model, tokens)
print(found)
raise SystemExit(not found.ok)
