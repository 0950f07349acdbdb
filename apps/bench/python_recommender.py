"""The case `26-tables`: a DLRM whose embeddings are on the servers, or in each worker's memory under DDP."""
import copy
import math
import time
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import tillite
import tillite.torch

TABLES, WIDTH, DENSE_INPUTS, BATCH, LEARNING_RATE = 26, 16, 13, 256, 0.1
FEATURES = [f"feature{index}" for index in range(TABLES)]


class Batch(NamedTuple):
    ids: torch.Tensor
    """A row for each table."""
    dense: torch.Tensor
    clicks: torch.Tensor


def layers(*sizes: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in zip(sizes, sizes[1:]) for layer in (nn.Linear(*pair), nn.ReLU())))


class DenseNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        first, second = torch.tril_indices(TABLES + 1, TABLES + 1, -1)
        self.pairs = first * (TABLES + 1) + second
        self.bottom = layers(DENSE_INPUTS, 512, 256, 64, WIDTH)
        self.top = layers(WIDTH + len(self.pairs), 512, 256, 1)[:-1]

    def forward(self, pooled: torch.Tensor, batch: Batch) -> torch.Tensor:
        dense = self.bottom(batch.dense)
        vectors = torch.cat([dense, pooled], 1).view(len(dense), TABLES + 1, WIDTH)
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).gather(1, self.pairs.expand(len(dense), -1))
        return nn.functional.binary_cross_entropy_with_logits(self.top(torch.cat([dense, products], 1)), batch.clicks)


class LocalTables(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        bound = math.sqrt(1 / rows)
        weight = torch.empty(rows, WIDTH).uniform_(-bound, bound)
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True, _weight=weight.clone())
                                  for _ in range(TABLES))

    def input_of(self, ids: torch.Tensor) -> Any:
        return ids[:, :, None].unbind()

    def prefetch(self, features: Any) -> None:
        pass

    def forward(self, features: Any) -> torch.Tensor:
        return torch.cat([bag(ids) for bag, ids in zip(self.bags, features)], 1)


class ServedTables(nn.Module):
    """If `is_fused`, one table holds the rows of all, and each feature has a range of its ids."""

    def __init__(self, job: tillite.Job, rows: int, is_fused: bool) -> None:
        super().__init__()
        tables = {"fused": FEATURES} if is_fused else {name: [name] for name in FEATURES}
        configs = [tillite.torch.EmbeddingBagConfig(rows, WIDTH, name, features) for name, features in tables.items()]
        self.collection = tillite.torch.EmbeddingBagCollection(job, configs, tillite.SGD(LEARNING_RATE))
        self.first_ids = torch.arange(TABLES)[:, None] * (rows if is_fused else 0)
        self.prefetch = self.collection.prefetch
        # Rows are made on first use. Make them all, so that the tables are as large as the peer's.
        for name, features in tables.items():
            for ids in torch.arange(job.rank, rows * len(features), job.worker_count).split(1 << 16):
                self.collection.embedding_bags[name].table.pull(ids)

    def input_of(self, ids: torch.Tensor) -> Any:
        return tillite.torch.KeyedJaggedTensor(FEATURES, (ids + self.first_ids).flatten(),
                                               lengths=torch.ones(ids.numel(), dtype=torch.int32))

    def forward(self, features: Any) -> torch.Tensor:
        return self.collection(features).values()


class Recommender(nn.Module):
    def __init__(self, tables: Any) -> None:
        super().__init__()
        self.tables, self.dense = tables, DenseNetwork()

    def forward(self, features: Any, batch: Batch) -> torch.Tensor:
        return self.dense(self.tables(features), batch)


class Training:
    def __init__(self, system: str, rows: int) -> None:
        self.rows, self.rank = rows, dist.get_rank()
        self.tables: Any = (LocalTables(rows) if system == "gloo"
                            else ServedTables(tillite.Job(), rows, system == "fused"))
        self.model = nn.parallel.DistributedDataParallel(Recommender(self.tables), gradient_as_bucket_view=True)
        if system != "gloo":
            tillite.torch.register_hook(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), LEARNING_RATE)
        self.generator = torch.Generator().manual_seed(2)

    def draw_batches(self) -> list[Batch]:
        """One for each worker. Ids follow Zipf's law with exponent 1, as in workloads/sparse.c."""
        def draw(*shape: int) -> torch.Tensor:
            return torch.rand(2, *shape, generator=self.generator)

        ids = ((self.rows + 1) ** draw(TABLES, BATCH).double()).long() - 1
        return [Batch(*parts) for parts in zip(ids, draw(BATCH, DENSE_INPUTS), draw(BATCH, 1).round())]

    def train(self, batches: list[Batch], inputs: list[Any]) -> None:
        for step, batch in enumerate(batches):
            self.optimizer.zero_grad(set_to_none=True)
            loss = self.model(inputs[step], batch)
            if step + 1 < len(inputs):
                self.tables.prefetch(inputs[step + 1])
            loss.backward()
            self.optimizer.step()

    def count_wrong_updates(self) -> int:
        """One more step, against a single process that has both workers' batches."""
        each = self.draw_batches()
        both = Batch(torch.cat([its.ids for its in each], 1), *(torch.cat(parts) for parts in list(zip(*each))[1:]))
        alone = copy.deepcopy(self.model.module.dense)
        alone.zero_grad(set_to_none=True)
        with torch.no_grad():
            before = self.tables(self.tables.input_of(both.ids))
        alone(before.requires_grad_(), both).backward()
        self.train([each[self.rank]], [self.tables.input_of(each[self.rank].ids)])
        with torch.no_grad():
            changes = (before - self.tables(self.tables.input_of(both.ids))).split(WIDTH, 1)
        pairs = [(ours.grad, theirs.grad)
                 for ours, theirs in zip(self.model.module.dense.parameters(), alone.parameters())]
        for ids, gradients, change in zip(both.ids, before.grad.split(WIDTH, 1), changes):
            pairs.append((change / LEARNING_RATE, (ids[:, None] == ids).float() @ gradients))
        return sum(bool((ours - theirs).norm() > 0.02 * theirs.norm()) for ours, theirs in pairs)


def prepare(system: str, rows: int) -> Callable[[int], tuple[str, str, float, int]]:
    training = Training(system, rows)
    step_ns = torch.tensor(1e9)

    def measure(duration_ns: int) -> tuple[str, str, float, int]:
        dist.broadcast(step_ns, 0)
        batches = [training.draw_batches()[training.rank] for _ in range(max(2, int(duration_ns / step_ns)))]
        inputs = [training.tables.input_of(batch.ids) for batch in batches]
        dist.barrier()
        began = time.perf_counter_ns()
        training.train(batches, inputs)
        step_ns.fill_((time.perf_counter_ns() - began) / len(batches))
        return "samples/s", "samples/s", BATCH * 1e9 / float(step_ns), training.count_wrong_updates()

    return measure
