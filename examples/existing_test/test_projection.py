import torch
from projection import project

from ipuverify import assert_matches


def test_projection():
    torch.manual_seed(0)
    module, x = torch.nn.Linear(64, 32, bias=False), torch.randn(16, 64)
    y = project(x.numpy(), module.weight.detach().numpy(), shards=4)
    assert_matches(y, module, x, replica_axis=0, dtype="float16", shards=4)
