"""A worker that checks what a server embedding refuses, warns of, and keeps over a restart.

It runs twice on one checkpoint-dir, with the argument `first` and then `resumed`.
"""
import copy
import os
import sys
import unittest
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tillite
from tillite.torch import Embedding, EmbeddingBag, ServerOptimizer, load_state_dict, register_hook

IDS = torch.arange(3)
check = unittest.TestCase()
raises, warns = check.assertRaisesRegex, check.assertWarnsRegex


def ones(job, name, rule=tillite.SGD(1.0), **options):
    return Embedding(job, name, 2, rule, initializer=1, **options)


def assert_rows(module, value):
    assert_close(module.table.pull(IDS), torch.full((3, 2), float(value)))


def without_a_server_optimizer_there_are_no_parameters(job):
    for module in ones(job, "bare"), EmbeddingBag(job, "bare bags", 2, tillite.SGD(1.0), initializer=1):
        head = nn.Linear(2, 1)
        earlier = torch.optim.Adam(head.parameters())
        head(torch.ones(2)).backward()
        earlier.step()

        model = nn.Sequential(module, head)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.load_state_dict(earlier.state_dict())
        optimizer.zero_grad()
        model(IDS[:, None]).sum().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.5, float("inf")) == 3
        optimizer.step()
        assert optimizer.state[head.bias]["step"] == 2
        assert not [*module.parameters(), *module.buffers()]


def a_frozen_module_stays_frozen(job):
    module = ones(job, "frozen").requires_grad_(False)
    model = nn.Sequential(module, nn.Linear(2, 1)).double()
    model(IDS).sum().backward()
    optimizer = ServerOptimizer(model)
    model(IDS).sum().backward()
    optimizer.step()
    assert_rows(module, 1)
    model.requires_grad_(True)
    module(IDS).sum().backward()
    optimizer.step()
    assert_rows(module, 0)


def ddp_averages_the_parameters_of_a_subclass(job):
    class Scaled(Embedding):
        def __init__(self):
            super().__init__(job, "scaled", 2, tillite.SGD(1.0), initializer=1)
            self.rows = len(IDS)
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, ids):
            return super().forward(ids).sum() / self.rows * self.scale

    model = DistributedDataParallel(Scaled())
    (model(IDS) * job.rank).backward()
    assert_close(float(model.module.scale.grad), job.worker_count - 1.0)


def setting_a_weight_draws_a_warning(job):
    model = nn.Sequential(ones(job, "warning"), nn.Linear(2, 1))
    with warns(UserWarning, r"load\(weight\)"):
        model[0].weight = model[1].weight


def copies_share_the_rows_and_warn_once(job):
    model = nn.Sequential(ones(job, "copied"), nn.Linear(2, 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        clone = copy.deepcopy(model).requires_grad_(False)
        clone.load_state_dict(model.state_dict())
    assert len(caught) == 1 and "stay on the servers" in str(caught[0].message)
    assert list(model.state_dict()) == ["1.weight", "1.bias"]
    assert sum(parameter.numel() for parameter in model.parameters()) == 3
    model[0](IDS).sum().backward()
    assert_rows(clone[0], 0)

    optimizer = ServerOptimizer(model)
    copy.deepcopy(model)(IDS).sum().backward()
    optimizer.step()
    assert_rows(model[0], 0)


def modules_of_one_table_make_one_step(job):
    first, second = (ones(job, "tied", tillite.Adagrad(0.5)) for _ in range(2))
    (first(IDS) + second(IDS)).sum().backward()
    assert_rows(first, 0.5)
    with raises(ValueError, "use one module in both places"):
        ServerOptimizer(nn.Sequential(first, second))


def held_gradients_wait_for_a_pass_that_accumulates(job):
    module = ones(job, "held")
    with module.no_sync():
        module(IDS).sum().backward()
    factor = torch.ones((), requires_grad=True)
    torch.autograd.grad(module(IDS).sum() * factor, factor)
    assert_rows(module, 1)
    module(IDS).sum().backward()
    assert_rows(module, -1)


def gradients_that_are_not_finite_are_refused(job):
    factor = float("inf") if job.rank == 0 else 1.0
    alone = ones(job, "alone")
    if job.rank == 0:
        with raises(tillite.InvalidArgument, '"alone" hold a NaN or an infinity'):
            (alone(IDS) * factor).sum().backward()
    else:
        alone(IDS).sum().backward()
    alone(IDS).sum().backward()
    assert_rows(alone, -1 + 1 / job.worker_count)

    hooked = DistributedDataParallel(nn.Sequential(ones(job, "hooked"), nn.Linear(2, 1)))
    register_hook(hooked)
    for _ in range(2):
        with raises(tillite.InvalidArgument, "ServerOptimizer"):
            (hooked(IDS) * factor).sum().backward()
    assert_rows(hooked.module[0], 1)

    stepped = ones(job, "stepped")
    optimizer = ServerOptimizer(stepped)
    (stepped(IDS) * factor).sum().backward()
    with raises(tillite.InvalidArgument, '"stepped"'):
        optimizer.step()
    assert_rows(stepped, 1)


def workers_may_have_unequal_backward_passes(job):
    module = ones(job, "unequal")
    optimizer = ServerOptimizer(module)
    for _ in range(2 * job.rank):
        module(IDS).sum().backward()
    if job.rank:
        nn.utils.clip_grad_value_(module.parameters(), 0.25)
    optimizer.step()
    assert_rows(module, 0.75)


def zeroed_rows_do_not_move_under_adam(job):
    module = ones(job, "zeroed", tillite.Adam(0.25))
    optimizer = ServerOptimizer(module)
    for ids in IDS, IDS + 3:
        module.zero_grad(set_to_none=False)
        module(ids).sum().backward()
        optimizer.step()
    assert_rows(module, 0.75)


def async_tables_take_each_workers_step(job):
    module = ones(job, "async", consistency="async")
    optimizer = ServerOptimizer(module)
    for _ in range(1 + job.rank):
        optimizer.zero_grad()
        module(IDS).sum().backward()
        optimizer.step()
    job.barrier()
    assert_rows(module, 1 - sum(range(job.worker_count + 1)))


def what_cannot_work_is_refused(job):
    module = ones(job, "refusing", tillite.Adam())
    model = nn.Sequential(module, nn.Linear(2, 1))
    with raises(RuntimeError, "as constants"):
        torch.jit.trace(model, IDS)
    with raises(TypeError, "the model itself"):
        ServerOptimizer(model.parameters())
    with raises(ValueError, "has no tillite.torch.Embedding"):
        ServerOptimizer(model[1])
    with raises(TypeError, "must be a torch.optim.Optimizer"):
        ServerOptimizer(model, tillite.SGD(0.1))
    older, newer = (ServerOptimizer(model, torch.optim.Adam(model.parameters())) for _ in range(2))
    with raises(RuntimeError, "newer ServerOptimizer"):
        older.step()
    with raises(ValueError, "is of the tables"):
        newer.load_state_dict(newer.local.state_dict())
    torch.optim.lr_scheduler.OneCycleLR(newer, 0.1, total_steps=10)
    with raises(ValueError, "cycle_momentum=False"):
        newer.step()


def the_hook_finds_the_open_job_from_any_group(job):
    for group in None, dist.new_group(list(range(job.worker_count))):
        model = DistributedDataParallel(nn.Linear(1, 1, bias=False), process_group=group)
        assert register_hook(model) is job
        model(torch.full((1, 1), float(job.rank))).sum().backward()
        assert float(model.module.weight.grad) == (job.worker_count - 1) / 2


def evaluation_evicts_no_rows(job):
    for padding in (None, 7):
        module = ones(job, f"evaluated {padding}", memory_limit="64K", evict=True, padding_idx=padding)
        module(IDS).sum().backward()
        if job.rank == 0:
            with torch.no_grad():
                assert module.eval()(torch.arange(100, 50000)).eq(1).all()
        job.barrier()
        assert_rows(module, 0)


def modules_take_the_options_of_rows(job):
    module = ones(job, "admitted", admit_after=2, expire_after=1, storage=torch.bfloat16)
    for ids, value, count in ((IDS, 1, 0), (IDS, 0, 3), (IDS + 3, 1, 0)):
        module(ids).sum().backward()
        assert_rows(module, value)
        assert module.table.row_count() == count


def a_new_module_trains_under_a_dropped_tables_name(job):
    old = ones(job, "reused")
    old(IDS).sum().backward()
    job.barrier()
    old.table.drop()
    new = ones(job, "reused", tillite.SGD(3.0))
    new(IDS).sum().backward()
    assert_rows(new, -2)
    with raises(tillite.Error, '"reused" has been dropped'):
        old(IDS)


def default_modules(job, **options):
    return [Embedding(job, name, 3, tillite.SGD(1.0), padding_idx=0, **options.get(name, {}))
            for name in ("users", "items", "older", "reseeded")]


def first_row(job, seed, the_id):
    table = tillite.SparseTable(job, f"seed {seed}", 3, initializer=tillite.Normal(), seed=seed)
    return table.pull(torch.tensor([the_id]))


def first(job):
    # 0 was the default seed of earlier releases.
    users, items, older, _ = default_modules(job, older=dict(seed=0))
    assert not torch.equal(users(IDS), items(IDS))
    assert_close(older(torch.tensor([1])), first_row(job, 0, 1))
    users.load(torch.ones(3, 3))
    users(IDS).sum().backward()
    job.step()
    job.checkpoint()

    folder = os.environ["TILLITE_CHECKPOINT_DIR"]
    misnamed = nn.ModuleDict(dict(users=nn.Embedding(3, 3), item=nn.Embedding(3, 3, padding_idx=0)))
    others = ["older", "reseeded", "seed 0"]
    with warns(UserWarning, '"item.weight", and no entry after the table "items"'):
        load_state_dict(folder, like=misnamed, ignore=others)
    named = nn.Module()
    named.users, named.items = misnamed.users, misnamed.item
    with warns(UserWarning, "not loaded: older"):
        assert_close(load_state_dict(folder, like=named)["items.weight"], items(IDS).detach())

    without_a_server_optimizer_there_are_no_parameters(job)
    a_frozen_module_stays_frozen(job)
    ddp_averages_the_parameters_of_a_subclass(job)
    setting_a_weight_draws_a_warning(job)
    copies_share_the_rows_and_warn_once(job)
    modules_of_one_table_make_one_step(job)
    held_gradients_wait_for_a_pass_that_accumulates(job)
    gradients_that_are_not_finite_are_refused(job)
    workers_may_have_unequal_backward_passes(job)
    zeroed_rows_do_not_move_under_adam(job)
    async_tables_take_each_workers_step(job)
    what_cannot_work_is_refused(job)
    evaluation_evicts_no_rows(job)
    modules_take_the_options_of_rows(job)
    a_new_module_trains_under_a_dropped_tables_name(job)
    the_hook_finds_the_open_job_from_any_group(job)


def resumed(job):
    users, items, older, reseeded = default_modules(job, reseeded=dict(seed=7))
    new_id = torch.tensor([9])
    assert_close(older(new_id), first_row(job, 0, 9))
    assert_close(reseeded(new_id), first_row(job, 7, 9))
    # Checkpoints depend on this value, the start of the SHA-256 of the name.
    assert_close(items(new_id), first_row(job, 0xe492d380854f3c5f, 9))
    users.load(torch.ones(3, 3))
    assert users(IDS)[:, 0].tolist() == [1, 0, 0]
    users.load(torch.full((3, 3), 2.0), overwrite=True)
    assert users(IDS)[:, 0].tolist() == [2, 2, 2]
    users(IDS).sum().backward()
    users.load(torch.full((3, 3), 3.0))
    assert users(IDS)[:, 0].tolist() == [3, 3, 3]


if __name__ == "__main__":
    with tillite.Job() as the_job:
        dist.init_process_group("gloo", rank=the_job.rank, world_size=the_job.worker_count)
        {"first": first, "resumed": resumed}[sys.argv[1]](the_job)
        dist.barrier()
        dist.destroy_process_group()
    print("all passed")
