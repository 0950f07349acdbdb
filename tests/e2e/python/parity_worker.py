"""A worker that runs one training loop on nn.Embedding and on a server embedding, under each feature, and compares.

The reference is always plain PyTorch: DDP over Gloo, and one torch.optim optimizer.
"""
import copy
import dataclasses
import inspect
import itertools
import warnings
from typing import Callable, Optional

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tillite
import tillite.torch

IDS, WIDTH, STEPS = 24, 4, 4
numbers = itertools.count()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(IDS, WIDTH, padding_idx=2)
        self.bags = nn.EmbeddingBag(IDS, WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH)
        with torch.no_grad():
            self.words.weight[2] = 0.5

    def forward(self, ids, wrap=lambda layer: layer, with_bags=True, with_words=True):
        def layer(x):
            if not with_words:
                return x
            return x * self.words(ids[:, 0]).tanh() + self.words(ids[:, 1])

        x = self.head(self.bags(ids) if with_bags else torch.ones(len(ids), WIDTH))
        return wrap(layer)(wrap(layer)(x)).square().mean()


class Scaler:
    """What GradScaler does to an optimizer, for releases whose own needs CUDA."""

    def __init__(self):
        self.factor = 65536.0

    def scale(self, loss):
        return loss * self.factor

    def unscale_(self, optimizer):
        gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
        self.overflowed = not all(gradient.div_(self.factor).isfinite().all() for gradient in gradients)

    def step(self, optimizer):
        if not self.overflowed:
            optimizer.step()

    def update(self):
        self.factor /= 2 if self.overflowed else 1


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def recomputed(reentrant):
    return lambda layer: lambda x: checkpoint(layer, x, use_reentrant=reentrant)


@dataclasses.dataclass
class Run:
    """One side of a comparison."""

    model: nn.Module
    wrapped: nn.Module
    optimizers: list
    generator: torch.Generator

    @property
    def optimizer(self):
        return self.optimizers[-1]

    def loss(self, **options):
        return self.wrapped(torch.randint(IDS, (6, 2), generator=self.generator), **options)

    def steps(self, count=STEPS, zero_grad=None):
        """The body of the caller's loop comes between zero_grad() and step()."""
        for step in range(count):
            for optimizer in self.optimizers:
                (zero_grad or optimizer.zero_grad)()
            yield step
            for optimizer in self.optimizers:
                optimizer.step()


@dataclasses.dataclass
class Feature:
    loop: Callable
    # "backward": no ServerOptimizer. "local": it steps the dense optimizer. "beside": the loop steps both.
    modes: tuple = ("backward", "local", "beside")
    rule: str = "Adagrad"
    hooks: tuple = (True, False)
    ddp: Optional[dict] = dataclasses.field(default_factory=dict)
    optimizer: dict = dataclasses.field(default_factory=dict)


FEATURES = {}
WITH_OPTIMIZER = ("local", "beside")


def feature(**options):
    return lambda loop: FEATURES.setdefault(loop.__name__, Feature(loop, **options)).loop


@feature()
def plain(run):
    for _ in run.steps():
        run.loss().backward()


FEATURES["unshared"] = Feature(plain, WITH_OPTIMIZER, optimizer=dict(share_gradients=False))


@feature(ddp=dict(static_graph=True))
def static_graph(run):
    plain(run)


@feature(ddp=dict(find_unused_parameters=True))
def frozen_itself(run):
    for step in run.steps(4, lambda: run.model.zero_grad(set_to_none=True)):
        run.model.words.requires_grad_(step != 1)
        run.loss().backward()


@feature(modes=WITH_OPTIMIZER, ddp=dict(find_unused_parameters=True))
def frozen_and_thawed(run):
    for step in run.steps(5, lambda: run.model.zero_grad(set_to_none=True)):
        run.model.words.requires_grad_(step != 1)
        if step == 3:
            for name, parameter in run.model.named_parameters():
                parameter.requires_grad = name.startswith("head")
        run.loss().backward()
        run.model.requires_grad_(True)


@feature(modes=WITH_OPTIMIZER, ddp=None)
def frozen_through_a_parent(run):
    run.model.requires_grad_(False)
    run.model.head.requires_grad_(True)
    plain(run)


@feature(ddp=None)
def checkpointed(run):
    def nested(layer):
        return recomputed(True)(lambda x: recomputed(True)(layer)(x) + recomputed(True)(layer)(x))

    for step in run.steps():
        run.loss(wrap=[recomputed(True), recomputed(False), nested, recomputed(True)][step]).backward()


@feature()
def checkpointed_under_ddp(run):
    for _ in run.steps():
        run.loss(wrap=recomputed(False)).backward()


@feature(ddp=None)
def failed_backward(run):
    def fail(gradient):
        raise MemoryError

    def failing(layer):
        return lambda x: (x.register_hook(fail), layer(x))[1] if x.grad_fn.name().startswith("Addmm") else layer(x)

    errors = []
    for _ in run.steps():
        try:
            run.loss(wrap=failing).backward()
        except MemoryError as error:
            errors.append(error)
        run.model.zero_grad()
        run.loss().backward()
    assert len(errors) == STEPS


@feature(modes=WITH_OPTIMIZER, ddp=None)
def gradients_that_are_only_looked_at(run):
    for _ in run.steps():
        torch.autograd.grad(run.loss(), list(run.model.parameters()), allow_unused=True)
        run.loss().backward(inputs=list(run.model.head.parameters()))
        run.loss().backward(inputs=list(run.model.parameters()))


@feature(ddp=None, rule="SGD")
def cast_to_double(run):
    run.model.double()
    plain(run)


@feature(modes=WITH_OPTIMIZER)
def accumulated(run):
    for _ in run.steps():
        for _ in range(3):
            run.loss().backward()


@feature(modes=WITH_OPTIMIZER)
def never_zeroed(run):
    for _ in run.steps(zero_grad=lambda: None):
        run.loss().backward()


@feature(modes=WITH_OPTIMIZER)
def zeroed_by_the_model(run):
    for _ in run.steps(zero_grad=lambda: run.model.zero_grad(set_to_none=False)):
        run.loss().backward()
        run.model.zero_grad(set_to_none=False)
        run.loss().backward()


@feature(hooks=(True,))
def no_sync(run):
    for _ in run.steps():
        with run.wrapped.no_sync():
            for _ in range(1 + dist.get_rank()):
                run.loss().backward()
        run.loss().backward()


FEATURES["no_sync_over_gloo"] = Feature(no_sync, WITH_OPTIMIZER, hooks=(False,))


@feature(modes=WITH_OPTIMIZER, rule="SGD")
def clipped(run):
    for step in run.steps():
        run.loss().backward()
        if step == 0:
            nn.utils.clip_grad_value_(run.model.parameters(), 0.01)
        else:
            assert nn.utils.clip_grad_norm_(run.model.parameters(), 0.05, [2, 1, "inf"][step - 1]) > 0.05


@feature(modes=("local",), rule="SGD")
def scheduled(run):
    scheduler = lr_scheduler.OneCycleLR(run.optimizer, 0.1, total_steps=8, cycle_momentum=False)
    for _ in range(6):
        run.optimizer.step(lambda: (run.optimizer.zero_grad(), run.loss().backward()))
        scheduler.step()


@feature(modes=("local",))
def state_reloaded(run):
    scheduler = lr_scheduler.StepLR(run.optimizer, 1, 0.5)
    for step in range(STEPS):
        for _ in run.steps(1):
            run.loss().backward()
        scheduler.step()
        if step == 0:
            saved = copy.deepcopy(run.optimizer.state_dict())
        if step == 2:
            state = run.optimizer.state_dict()
            run.optimizer.load_state_dict({**saved, "state": state["state"]})


@feature(modes=("local",), rule="SGD")
def scaled(run, count=STEPS):
    scaler = torch.amp.GradScaler("cpu") if hasattr(torch.amp, "GradScaler") else Scaler()

    def overflowing(layer):
        """Only in the rows' gradients."""
        def spoiled(x):
            rows = run.model.words(torch.tensor([5]))
            rows.register_hook(lambda gradient: gradient * float("inf"))
            return layer(x) + rows
        return spoiled

    for step in range(count):
        run.optimizer.zero_grad()
        overflows = dist.get_rank() == dist.get_world_size() - 1 and step in (1, STEPS + 1)
        scaler.scale(run.loss(**(dict(wrap=overflowing) if overflows else {}))).backward()
        scaler.unscale_(run.optimizer)
        nn.utils.clip_grad_norm_(parameters_of(run.optimizer), 0.5)
        scaler.step(run.optimizer)
        scaler.update()


@feature(hooks=(True,), ddp=dict(find_unused_parameters=True))
def used_by_some_workers(run):
    for step in run.steps():
        run.loss(with_bags=step == dist.get_rank()).backward()


@feature(modes=WITH_OPTIMIZER, rule="SGD", ddp=dict(find_unused_parameters=True))
def clipped_and_used_by_one_worker(run):
    for step in run.steps():
        is_user = step == dist.get_rank()
        run.loss(with_bags=is_user, with_words=is_user).backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.05)


@feature(hooks=(True,), rule="SGD")
def joined(run):
    for _ in range(2):
        with run.wrapped.join():
            for _ in run.steps(2 + 2 * dist.get_rank()):
                with run.wrapped.no_sync():
                    run.loss().backward()
                run.loss().backward()


FEATURES["joined_unshared"] = Feature(joined, ("local",), "SGD", (True,), optimizer=dict(share_gradients=False))


@feature(hooks=(True,), rule="SGD", ddp=dict(find_unused_parameters=True))
def joined_with_unused(run):
    with run.wrapped.join():
        for step in run.steps(2 + 2 * dist.get_rank()):
            run.loss(with_bags=step % 2).backward()


@feature(modes=WITH_OPTIMIZER, hooks=(True,), rule="SGD")
def joined_and_accumulated(run):
    with run.wrapped.join():
        for _ in run.steps(1 + 3 * dist.get_rank()):
            for _ in range(3):
                run.loss().backward()


@feature(modes=("local",), hooks=(True,), rule="SGD")
def joined_and_scaled(run):
    with run.wrapped.join():
        scaled(run, STEPS + 3 * dist.get_rank())


def train(job, its, initial, mode, hook):
    """`mode` is None for the reference. Returns the weights."""
    model = copy.deepcopy(initial)
    if mode:
        for name, kind, options in [("words", tillite.torch.Embedding, dict(padding_idx=2)),
                                    ("bags", tillite.torch.EmbeddingBag, {})]:
            module = kind(job, f"{name} {next(numbers)}", WIDTH, getattr(tillite, its.rule)(0.05), **options)
            module.load(getattr(initial, name).weight)
            setattr(model, name, module)
    wrapped = model if its.ddp is None else DistributedDataParallel(model, **its.ddp)
    if mode and hook and its.ddp is not None:
        assert tillite.torch.register_hook(wrapped) is job
    optimizers = [tillite.torch.ServerOptimizer(wrapped, **its.optimizer)] if mode == "beside" else []
    optimizers.insert(0, getattr(torch.optim, its.rule)(model.parameters(), 0.05))
    if mode == "local":
        optimizers = [tillite.torch.ServerOptimizer(wrapped, optimizers[0], **its.optimizer)]
    # Without DDP the dense weights stay equal only if the batches are.
    its.loop(Run(model, wrapped, optimizers, torch.Generator().manual_seed(0 if its.ddp is None else job.rank)))
    with torch.no_grad():
        every_id = torch.arange(IDS)
        return dict(words=model.words(every_id), bags=model.bags(every_id[:, None]), **model.head.state_dict())


def skipped_buckets_do_not_hang(job):
    if "skip_all_reduce_unused_params" not in inspect.signature(DistributedDataParallel.__init__).parameters:
        print(f"SKIPPED: PyTorch {torch.__version__} has no skip_all_reduce_unused_params")
        return

    class Middle(nn.ModuleList):
        def forward(self, x):
            return self[2](self[1](x)).sum()

    initial = Middle(nn.Linear(600, 600, bias=False) for _ in range(4))
    hooked, reference = (DistributedDataParallel(copy.deepcopy(initial), bucket_cap_mb=1, find_unused_parameters=True,
                                                 skip_all_reduce_unused_params=True) for _ in range(2))
    tillite.torch.register_hook(hooked)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for model in (hooked, reference) * 3:
            model(torch.full((1, 600), 1.0 + job.rank)).backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in (hooked, reference)))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Detected call of|Seems like|None of the inputs")
    torch.manual_seed(1)
    with tillite.Job() as the_job:
        dist.init_process_group("gloo", rank=the_job.rank, world_size=the_job.worker_count)
        the_initial = Model()
        for its_name, the_feature in FEATURES.items():
            print(f"comparing {its_name}\n", end="", flush=True)
            expected = train(the_job, the_feature, the_initial, None, False)
            assert not torch.equal(expected["weight"].float(), the_initial.head.weight)
            for the_mode in the_feature.modes:
                for the_hook in the_feature.hooks if the_feature.ddp is not None else [False]:
                    assert_close(train(the_job, the_feature, the_initial, the_mode, the_hook), expected, rtol=1e-4,
                                 atol=1e-4, msg=lambda text: f"{its_name}, {the_mode}, hook {the_hook}: {text}")
        skipped_buckets_do_not_hang(the_job)
        dist.barrier()
        dist.destroy_process_group()
    print("all passed")
