"""A worker that trains an EmbeddingBagCollection beside nn.EmbeddingBags, and compares."""
import copy
import itertools
import os
import re
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tillite
import tillite.torch
from tillite.torch import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

IDS, SAMPLES, STEPS = 12, 5, 5
KEYS = ["unused", "query", "seen", "user", "item"]
numbers = itertools.count()


def configs(weighted=False):
    """Two features share a table, and "item" is in two tables."""
    n = next(numbers)
    return [EmbeddingBagConfig(IDS, 4, f"users{n}", ["user"]),
            EmbeddingBagConfig(IDS, 4, f"items{n}", ["item", "seen"]),
            EmbeddingBagConfig(IDS, 3, f"words{n}", ["query", "item"], "sum" if weighted else PoolingType.MEAN)]


def batches(seed):
    """By turns: bags of any length, one id in each, and no id at all."""
    generator = torch.Generator().manual_seed(seed)
    for step in range(STEPS):
        lengths = torch.randint(*[(0, 4), (1, 2), (0, 4), (0, 1), (1, 2)][step], (len(KEYS) * SAMPLES,),
                                generator=generator)
        count = int(lengths.sum())
        yield KeyedJaggedTensor(KEYS, torch.randint(IDS, (count,), generator=generator),
                                torch.rand(count, generator=generator), lengths.int())


class Plain(nn.Module):
    def __init__(self, tables, weighted=False):
        super().__init__()
        self.tables, self.weighted = tables, weighted
        self.embedding_bags = nn.ModuleDict({
            each.name: nn.EmbeddingBag(IDS, each.embedding_dim, mode=getattr(each.pooling, "name", "sum").lower())
            for each in tables})

    def forward(self, batch):
        pooled = []
        for table in self.tables:
            for feature in table.feature_names:
                offsets = batch.offsets()[KEYS.index(feature) * SAMPLES:][:SAMPLES + 1]
                part = slice(offsets[0], offsets[-1])
                pooled.append(self.embedding_bags[table.name](batch.values()[part], offsets[:-1] - offsets[0],
                                                              batch.weights_or_none()[part] if self.weighted else None))
        return torch.cat(pooled, 1)


class Model(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags, self.head = bags, nn.Linear(18, 2)

    def forward(self, batch, recomputed=False):
        def layer(scale):
            pooled = self.bags(batch)
            return scale * (pooled if isinstance(pooled, torch.Tensor) else pooled.values())

        scale = torch.ones(1, requires_grad=recomputed)
        pooled = checkpoint(layer, scale, use_reentrant=True) + layer(scale) if recomputed else layer(scale)
        return (self.head(pooled) - 1).square().mean()


def pair(job, weighted=False, **options):
    plain = Model(Plain(configs(weighted), weighted))
    served = copy.deepcopy(plain)
    served.bags = EmbeddingBagCollection(job, plain.bags.tables, tillite.SGD(0.5), is_weighted=weighted, **options)
    for name, module in served.bags.embedding_bags.items():
        module.load(plain.bags.embedding_bags[name].weight)
    return plain, served


def train(job, model, ddp, with_optimizer, prefetch, frozen=False, recomputed=False):
    """Returns the losses and the weights."""
    is_served = isinstance(model.bags, EmbeddingBagCollection)
    list(model.bags.embedding_bags.values())[1].requires_grad_(not frozen)
    wrapped = DistributedDataParallel(model) if ddp else model
    if ddp == "hook" and is_served:
        tillite.torch.register_hook(wrapped)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    if with_optimizer and is_served:
        optimizer = tillite.torch.ServerOptimizer(wrapped, optimizer)
    losses, data = [], list(batches(job.rank if ddp else 0))
    for batch, following in zip(data, data[1:] + data[:1]):
        def prefetch_if(moment):
            if is_served and prefetch == moment:
                model.bags.prefetch(following)

        optimizer.zero_grad()
        prefetch_if("first")
        losses.append(wrapped(batch, recomputed))
        prefetch_if("before backward")
        losses[-1].backward()
        if with_optimizer:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        prefetch_if("last")
    model.eval()
    with torch.no_grad():
        return losses, model(data[0]), [bag(torch.arange(IDS)[:, None]) for bag in model.bags.embedding_bags.values()]


def trains_as_plain_bags_do(job):
    moments = [None, "first", "before backward", "last"]
    runs = [dict(ddp=ddp, with_optimizer=with_optimizer, prefetch=prefetch) for ddp, with_optimizer, prefetch
            in itertools.product([None, "gloo", "hook"], [False, True], moments)]
    for with_optimizer in (False, True):
        base = dict(ddp=None, with_optimizer=with_optimizer, prefetch="before backward")
        runs += [{**base, "ddp": "hook", "frozen": True}, {**base, "recomputed": True}, {**base, "weighted": True}]
    for run in runs:
        plain, served = pair(job, run.pop("weighted", False))
        assert_close(train(job, served, **run), train(job, plain, **run), rtol=1e-4, atol=1e-5,
                     msg=lambda text: f"{run}: {text}")


def pulls_start_when_they_should(job):
    plain, served = pair(job)
    first, second = itertools.islice(batches(0), 2)
    events = []
    for module in served.bags.embedding_bags.values():
        for event, method in (("pull", "_start_lent_pull"), ("push", "start_push")):
            def start(*arguments, event=event, original=getattr(module.table, method)):
                events.append(event)
                return original(*arguments)
            setattr(module.table, method, start)

    loss = served(first)
    served.bags.prefetch(second)
    assert events == ["pull"] * 3
    loss.backward()
    assert events == ["pull"] * 3 + ["push"] * 3 + ["pull"] * 3
    loss = served(second)
    assert len(events) == 9

    with torch.no_grad():
        before = served.bags(first).values()
    served.bags.prefetch(first, stale=True)
    loss.backward()
    assert_close(served.bags(first).values(), before)
    assert not torch.allclose(served.bags(first).values(), before)

    # Neither changed ids nor changed rows go unnoticed.
    served.eval()
    served.bags.prefetch(first)
    served.bags.prefetch(second)
    second.values().copy_((second.values() + 1) % IDS)
    for name, module in served.bags.embedding_bags.items():
        module.load(plain.bags.embedding_bags[name].weight)
    with torch.no_grad():
        for batch in (second, first):
            assert_close(served.bags(batch).values(), plain.bags(batch))
    served.bags.prefetch(first)
    assert_close(copy.deepcopy(served.bags)(first).values(), plain.bags(first))

    job.barrier()
    served.bags.prefetch(second)
    for module in served.bags.embedding_bags.values():
        module.table.delete(torch.arange(IDS))
    with torch.no_grad():
        assert not torch.allclose(served.bags(second).values(), plain.bags(second))


def evaluation_evicts_nothing(job):
    bags = EmbeddingBagCollection(job, [EmbeddingBagConfig(1, 16, "bounded")], tillite.SGD(1), evict=True,
                                  memory_limit="1M")
    trained = KeyedJaggedTensor.from_dict({"bounded": torch.arange(100)})
    bags(trained).values().sum().backward()
    bags.eval()
    before = bags(trained).values()
    for start in range(1000, 100000, 5000):
        unseen = KeyedJaggedTensor.from_dict({"bounded": torch.arange(start, start + 5000)})
        bags.prefetch(unseen)
        with torch.no_grad():
            bags(unseen)
    assert_close(bags(trained).values(), before)


def names_and_initial_rows_are_torchrecs(job):
    tables = [EmbeddingBagConfig(100, 8, "items"), EmbeddingBagConfig(100, 8, "keys", ["items", "seen"])]
    rules = {"items": tillite.SGD(1), "keys": tillite.Adagrad()}
    bags = EmbeddingBagCollection(job, tables, rules, seed=3)
    ids = torch.tensor([7, -1, 2**62])
    result = bags(KeyedJaggedTensor.from_dict({"seen": [[7, -1], [], [2**62]], "items": ids}))
    assert result.keys() == ["items@items", "items@keys", "seen"] and result.offset_per_key() == [0, 8, 16, 24]
    rows = result["items@keys"]
    assert_close(result.to_dict()["seen"], torch.stack([rows[0] + rows[1], 0 * rows[0], rows[2]]))
    assert 0.05 < rows.abs().max() <= 0.1 and not torch.equal(rows, result["items@items"])
    assert bags(KeyedJaggedTensor.from_dict({"seen": [], "items": []})).values().shape == (0, 24)
    assert bags.double()(KeyedJaggedTensor.from_dict({"seen": ids, "items": ids})).values().dtype == torch.float64


def fills_a_plain_model(job):
    plain, served = pair(job)
    batch = next(batches(0))
    served(batch).backward()
    job.checkpoint()
    plain.load_state_dict(tillite.torch.load_state_dict(os.environ["TILLITE_CHECKPOINT_DIR"], like=plain))
    assert_close(plain(batch), served(batch))


def refuses(pattern, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (TypeError, ValueError) as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"no error matches {pattern}")


def bad_input_is_refused(job):
    rule, one = tillite.SGD(1), EmbeddingBagConfig(4, 2, "one")
    refuses("two tables are named", EmbeddingBagCollection, job, [one, one], rule)
    refuses("at least one table", EmbeddingBagCollection, job, [], rule)
    refuses("needs a name", EmbeddingBagCollection, job, [EmbeddingBagConfig(4, 2)], rule)
    refuses("sum or mean", EmbeddingBagCollection, job, [EmbeddingBagConfig(4, 2, "x", pooling="max")], rule)
    refuses("list of different", EmbeddingBagCollection, job, [EmbeddingBagConfig(4, 2, "x", "user")], rule)
    refuses("optimizers for two", EmbeddingBagCollection, job, [one], {"two": rule})
    refuses("no padding_idx", EmbeddingBagCollection, job, [one], rule, padding_idx=0)
    refuses('"a" has 1, "b" has 2', KeyedJaggedTensor.from_dict, {"a": [1], "b": [1, 2]})
    bags = EmbeddingBagCollection(job, [one], rule)
    refuses("lacks the feature 'one'", bags, KeyedJaggedTensor(["two"], [1], lengths=[1]))
    refuses("add up to 2", bags, KeyedJaggedTensor(["one"], [1], lengths=[2]))
    refuses("negative", bags, KeyedJaggedTensor(["one"], [1], lengths=[2, -1]))
    refuses("must be integers", bags, KeyedJaggedTensor(["one"], [1.5], lengths=[1]))
    refuses("each feature of each sample", bags, KeyedJaggedTensor(["one", "two"], [1], lengths=[1]))
    refuses('"one" hold a NaN', (bags(KeyedJaggedTensor(["one"], [1], lengths=[1])).values().sum() / 0).backward)
    refuses("a weight for each id", EmbeddingBagCollection(job, [one], rule, is_weighted=True),
            KeyedJaggedTensor(["one"], [1], offsets=[0, 1]))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "the rows of a tillite embedding|no entry of the model")
    torch.manual_seed(1)
    with tillite.Job() as the_job:
        dist.init_process_group("gloo", rank=the_job.rank, world_size=the_job.worker_count)
        for check in (fills_a_plain_model, trains_as_plain_bags_do, pulls_start_when_they_should,
                      evaluation_evicts_nothing, names_and_initial_rows_are_torchrecs, bad_input_is_refused):
            check(the_job)
        dist.barrier()
        dist.destroy_process_group()
    print("all passed")
