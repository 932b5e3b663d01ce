import torch

projection = torch.nn.Linear(64, 32, bias=False)
