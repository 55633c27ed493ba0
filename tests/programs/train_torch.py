"""Trains a small model of torch's, alone or under torchrun, and prints its losses. Saves it if given a path."""

import json
import os
import sys

import torch
from torch import distributed, nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
rank, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.unused = (
            nn.Embedding(9, 8),
            nn.Conv1d(6, 6, 3, padding=1),
            nn.Linear(2, 2),
        )
        self.gru, self.norm, self.head = (
            nn.GRU(8, 8, batch_first=True),
            nn.LayerNorm(8),
            nn.Linear(8, 9),
        )

    def forward(self, tokens):
        x = self.gru(self.mix(self.embed(tokens)))[0]
        return self.head(
            self.norm(nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
        )


model = Model().to(device)
if count > 1:
    distributed.init_process_group("nccl")
    torch.cuda.set_device(rank)
    model = nn.parallel.DistributedDataParallel(
        model, device_ids=[rank], find_unused_parameters=True
    )
optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4), []
for tokens in torch.randint(9, (5, 4, 6)):
    tokens = tokens[rank::count].to(device)
    optimizer.zero_grad()
    (loss := nn.functional.cross_entropy(model(tokens).mT, tokens)).backward()
    optimizer.step()
    if count > 1:
        distributed.all_reduce(loss := loss.detach() / count)
        distributed.barrier()
    losses.append(loss.item())
if rank == 0:
    for path in sys.argv[1:]:
        torch.save(model.state_dict(), path)
        assert "jax" not in sys.modules
    print(json.dumps(losses))
