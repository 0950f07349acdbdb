"""An embedding whose rows and optimizer live on the servers, checked at each step against a local nn.Embedding.

    tillite run -w 2 -s 2 -- python3 embedding.py
"""
import torch
from torch import nn

import tillite
import tillite.torch

WORDS, WIDTH, BATCH = 1000, 16, 64


def loss_of(embedding: nn.Module, pairs: torch.Tensor) -> torch.Tensor:
    """Two words should score 1 if their sum is even, and 0 if not."""
    scores = (embedding(pairs[:, 0]) * embedding(pairs[:, 1])).sum(1)
    return nn.functional.mse_loss(scores, (pairs.sum(1) % 2 == 0).float())


with tillite.Job() as job:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    local = nn.Embedding(WORDS, WIDTH, sparse=True)
    local_optimizer = torch.optim.Adagrad(local.parameters(), lr=0.1)
    served = tillite.torch.Embedding(job, "words", WIDTH, tillite.Adagrad(lr=0.1))
    served.load(local.weight)

    for step in range(50):
        pairs = torch.randint(WORDS, (job.worker_count * BATCH, 2))
        # The servers take one step on the mean of the workers' gradients, as backward() ends.
        loss_of(served, pairs.chunk(job.worker_count)[job.rank]).backward()

        local_optimizer.zero_grad()
        loss_of(local, pairs).backward()
        local_optimizer.step()
        with torch.no_grad():
            torch.testing.assert_close(served(torch.arange(WORDS)), local.weight, rtol=1e-4, atol=1e-4)

    if job.rank == 0:
        print(f"{step + 1} steps match nn.Embedding")
