"""Many embedding tables that are looked up together."""
from __future__ import annotations

import collections
import dataclasses
import enum
import itertools
import math
from typing import Any, Mapping, NamedTuple, Optional, Sequence, Union

import torch
from torch.nn import functional

from ._memory import lend_parts
from ._torch_backward import RowGradients, may_be_recomputing, sum_repeats
from ._torch_jagged import KeyedJaggedTensor, KeyedTensor, offsets_of
from ._torch_modules import EmbeddingBag, seed_of, step_together
from ._torch_prefetch import Pull
from .job import Job
from .options import Optimizer, Uniform

# The batch in hand and the next, for training and for evaluation.
_MOST_PREFETCHED = 4


class PoolingType(enum.Enum):
    SUM = "SUM"
    MEAN = "MEAN"


@dataclasses.dataclass
class EmbeddingBagConfig:
    """One table. Any 64-bit id has a row: `num_embeddings` only scales the rows' initial values."""

    num_embeddings: int
    embedding_dim: int
    name: str = ""
    feature_names: list[str] = dataclasses.field(default_factory=list)
    """By default, one feature with the table's name."""
    pooling: Union[PoolingType, str] = PoolingType.SUM
    weight_init_min: Optional[float] = None
    weight_init_max: Optional[float] = None
    """Rows start uniform between these two, which default to -/+ sqrt(1 / num_embeddings)."""


def _mode_of(config: Any, is_weighted: bool) -> str:
    mode = str(getattr(config.pooling, "name", config.pooling)).lower()
    if mode not in (("sum",) if is_weighted else ("sum", "mean")):
        raise ValueError(f'the pooling of table "{config.name}" is {config.pooling}; it must be '
                         + ("sum, as the collection is weighted" if is_weighted else "sum or mean"))
    return mode


def _initializer_of(config: Any) -> Uniform:
    if config.num_embeddings < 1:
        raise ValueError(f'num_embeddings of table "{config.name}" is {config.num_embeddings}; it must be at least 1')
    bound = math.sqrt(1 / config.num_embeddings)
    low, high = getattr(config, "weight_init_min", None), getattr(config, "weight_init_max", None)
    return Uniform(-bound if low is None else low, bound if high is None else high)


def _features_of(config: Any) -> list[str]:
    names = config.feature_names or [config.name]
    if isinstance(names, str) or len(set(names)) < len(names):
        raise ValueError(f'feature_names of table "{config.name}" is {names!r}; it must be a list of different names')
    return list(names)


def _check_names(names: list[str]) -> None:
    if not names:
        raise ValueError("an EmbeddingBagCollection needs at least one table")
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f'two tables are named "{name}"; to share one, list both features in its feature_names')
        if not name or "." in name:
            raise ValueError(f"a table is named {name!r}; each needs a name, with no dot, as a module does")


class _Group(NamedTuple):
    """Neighbouring tables with the same width and pooling. Their bags are pooled by one call."""

    modules: list[EmbeddingBag]
    features: list[list[str]]


class _Input:
    """A copy of a batch's ids on the CPU, checked."""

    def __init__(self, features: Any) -> None:
        self.keys = list(features.keys())
        values, lengths = features.values(), features.lengths()
        for name, tensor in (("ids", values), ("lengths", lengths)):
            if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
                raise TypeError(f"the batch's {name} must be integers, not {tensor.dtype}")
        self.ids = values.to("cpu", torch.int64, copy=True)
        self.lengths = lengths.to("cpu", torch.int64, copy=True)
        self.samples, extra = divmod(self.lengths.numel(), max(len(self.keys), 1))
        is_uneven = getattr(features, "variable_stride_per_key", bool)()
        if extra or is_uneven or self.ids.dim() != 1 or self.lengths.dim() != 1:
            raise ValueError(f"the batch has {len(self.keys)} features, ids of shape {tuple(self.ids.shape)} and "
                             f"lengths of shape {tuple(self.lengths.shape)}; both must be flat, with a length for each "
                             "feature of each sample")
        shortest, longest = map(int, self.lengths.aminmax()) if self.samples else (0, 0)
        if shortest < 0 or int(self.lengths.sum()) != len(self.ids):
            raise ValueError(f"the batch has {len(self.ids)} ids, but its lengths add up to {int(self.lengths.sum())}"
                             + (", and one is negative" if shortest < 0 else ""))
        self.has_single_ids = shortest == longest == 1
        self.bag_starts = [index * self.samples for index in range(len(self.keys) + 1)]
        self.id_starts = self.bag_starts if self.has_single_ids else offsets_of(self.lengths)[self.bag_starts].tolist()
        self._places = {key: place for place, key in enumerate(self.keys)}
        if len(self._places) < len(self.keys):
            raise ValueError(f"the batch names a feature twice: {', '.join(self.keys)}")

    def equals(self, features: Any) -> bool:
        return (self.keys == list(features.keys()) and torch.equal(self.ids, features.values().to("cpu", torch.int64))
                and torch.equal(self.lengths, features.lengths().to("cpu", torch.int64)))

    def places_of(self, names: Sequence[str]) -> list[int]:
        try:
            return [self._places[name] for name in names]
        except KeyError as missing:
            raise ValueError(f"the batch lacks the feature {missing}; it has {', '.join(self.keys)}") from None


def _select(tensor: torch.Tensor, starts: list[int], places: list[int]) -> torch.Tensor:
    """The parts of `tensor` that belong to the features at `places`, in that order."""
    if places == list(range(places[0], places[-1] + 1)):
        return tensor[starts[places[0]]:starts[places[-1] + 1]]
    return torch.cat([tensor[starts[place]:starts[place + 1]] for place in places])


class _GroupLookup:
    """One group's pulls for one batch. All of them fill `rows`."""

    def __init__(self, group: _Group, batch: _Input) -> None:
        self.group, self.batch = group, batch
        places = [batch.places_of(names) for names in group.features]
        self.places = list(itertools.chain(*places))
        counts = [sum(batch.id_starts[place + 1] - batch.id_starts[place] for place in its) for its in places]
        ids = _select(batch.ids, batch.id_starts, self.places).contiguous()
        # Each id's row in `rows`. With one id in every bag, looking for repeats takes longer than pulling them.
        self.indices: Optional[torch.Tensor] = None
        if not batch.has_single_ids:
            distinct, indices = zip(*(torch.unique(its, return_inverse=True) for its in ids.split(counts)))
            ids, counts = torch.cat(distinct), [len(its) for its in distinct]
            self.indices = torch.cat([its + start for its, start in zip(indices, itertools.accumulate([0, *counts]))])
        table = group.modules[0].table
        self.ids, self.counts = ids, counts
        self.rows = torch.empty(sum(counts), table.row_length, dtype=getattr(torch, table.dtype), device="cpu")
        lent = zip(lend_parts(ids, counts), lend_parts(self.rows, counts))
        self.pulls = [Pull(module.table, *its, module.training) for module, its in zip(group.modules, lent)]

    def pool(self, rows: torch.Tensor, weights: Optional[torch.Tensor]) -> torch.Tensor:
        """A row for each sample, with the group's features side by side."""
        batch = self.batch
        if weights is not None:
            weights = _select(weights, batch.id_starts, self.places).to(rows)
        if self.indices is None:
            bags = rows if weights is None else rows * weights[:, None]
        elif not len(rows):
            # Still made from `rows`, so that the tables take their step.
            bags = rows.sum(0).expand(len(self.places) * batch.samples, -1)
        else:
            starts = offsets_of(_select(batch.lengths, batch.bag_starts, self.places))[:-1]
            bags = functional.embedding_bag(self.indices.to(rows.device), rows, starts.to(rows.device),
                                            mode=self.group.modules[0].mode, per_sample_weights=weights)
        return bags.view(len(self.places), batch.samples, rows.shape[1]).transpose(0, 1).flatten(1)


class _Rows(torch.autograd.Function):
    """Makes a group's pulled rows depend on its modules' leaf tensors, and hands each module its gradient."""

    @staticmethod
    def forward(ctx: Any, lookup: _GroupLookup, device: torch.device, *leaves: torch.Tensor) -> torch.Tensor:
        ctx.modules, ctx.counts, ctx.has_repeats = lookup.group.modules, lookup.counts, lookup.indices is None
        ctx.ids = lookup.ids
        return lookup.rows.detach().to(device, leaves[0].dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Optional[torch.Tensor], ...]:
        parts = map(RowGradients, ctx.ids.to(gradient.device).split(ctx.counts),
                    gradient.detach().clone(memory_format=torch.contiguous_format).split(ctx.counts))
        results = []
        for module, gradients, is_wanted in zip(ctx.modules, parts, ctx.needs_input_grad[2:]):
            # A push sums repeats by itself, but clipping must see the sums.
            if is_wanted and ctx.has_repeats and not module._steps_in_backward:
                gradients = sum_repeats(gradients)
            results.append(module._note_gradient(gradients) if is_wanted else None)
        return (None, None, *results)


class _Lookup:
    """All pulls for one batch."""

    def __init__(self, groups: Sequence[_Group], features: Any, may_be_stale: bool = False) -> None:
        self.batch = _Input(features)
        self.may_be_stale = may_be_stale
        self.groups = [_GroupLookup(group, self.batch) for group in groups]
        self.pulls = [pull for group in self.groups for pull in group.pulls]

    def finish(self, modules: Sequence[EmbeddingBag]) -> None:
        for module, pull in zip(modules, self.pulls):
            pull.start_if_needed(module._makes_rows, self.may_be_stale)
        # The last is likely to end last, which makes this one wait.
        for pull in reversed(self.pulls):
            pull.wait()


class _Prefetched(list[_Lookup]):
    def __deepcopy__(self, memo: object) -> _Prefetched:
        return _Prefetched()


class EmbeddingBagCollection(torch.nn.Module):
    """Several EmbeddingBags, as in TorchRec, whose rows are pulled in one wait.

    `optimizer` is one rule for all tables, or a dict with one for each table's name. Further keywords are those of
    tillite.SparseTable, and apply to every table. `embedding_bags[name]` is a table's own module.
    """

    def __init__(self, job: Job, tables: Sequence[EmbeddingBagConfig],
                 optimizer: Union[Optimizer, Mapping[str, Optimizer]], *, is_weighted: bool = False,
                 **table_options: Any) -> None:
        super().__init__()
        self._configs, self._is_weighted = list(tables), is_weighted
        names = [config.name for config in self._configs]
        _check_names(names)
        rules = optimizer if isinstance(optimizer, Mapping) else dict.fromkeys(names, optimizer)
        if set(rules) != set(names):
            raise ValueError(f"there are optimizers for {', '.join(rules)}, but the tables are {', '.join(names)}")
        if refused := table_options.keys() & {"padding_idx", "mode", "include_last_offset"}:
            raise TypeError(f"an EmbeddingBagCollection has no {min(refused)}; its tables and its batches say that")
        features = [_features_of(config) for config in self._configs]
        options: list[dict[str, Any]] = [
            {"initializer": _initializer_of(config), "mode": _mode_of(config, is_weighted), **table_options}
            for config in self._configs]

        # Assigned past ModuleDict's checks, which refuse a table called "items" or "keys".
        self.embedding_bags = torch.nn.ModuleDict()
        modules = []
        for config, its_options in zip(self._configs, options):
            if "seed" in its_options:
                its_options["seed"] = (its_options["seed"] + seed_of(config.name)) % 2**64
            modules.append(EmbeddingBag(job, config.name, config.embedding_dim, rules[config.name], **its_options))
            self.embedding_bags._modules[config.name] = modules[-1]
        step_together(job, modules)

        self._features = features
        uses = collections.Counter(itertools.chain(*features))
        self._keys = [f"{key}@{name}" if uses[key] > 1 else key for name, keys in zip(names, features) for key in keys]
        self._widths = [module.embedding_dim for module, keys in zip(modules, features) for _ in keys]
        self._prefetched = _Prefetched()
        self._versions_in_use: list[int] = []
        """Of the tables, at the last forward pass that had gradients."""

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def _groups(self) -> list[_Group]:
        features = iter(self._features)
        runs = [list(run) for _, run in itertools.groupby(
            self.embedding_bags.values(), lambda module: (module.embedding_dim, module.mode, module._leaf.dtype))]
        return [_Group(run, [next(features) for _ in run]) for run in runs]

    def prefetch(self, features: KeyedJaggedTensor, *, stale: bool = False) -> None:
        """Start pulling the rows of a batch that a later forward pass will get.

        The result is exactly what it would have been: if a step is under way, the pulls follow its pushes. With
        `stale` they start now, and the rows may lack that step.
        """
        lookup = _Lookup(self._groups(), features, stale)
        for index, (module, pull) in enumerate(zip(self.embedding_bags.values(), lookup.pulls)):
            is_in_step = bool(self._versions_in_use) and self._versions_in_use[index] == module.table._version
            if stale or not (is_in_step and module.training and module._leaf.requires_grad):
                pull.start()
            if not stale:
                pull.start_after_next_push()
        self._prefetched.append(lookup)
        del self._prefetched[:-_MOST_PREFETCHED]

    def _lookup_of(self, features: KeyedJaggedTensor) -> _Lookup:
        for index, lookup in enumerate(self._prefetched):
            if lookup.batch.equals(features):
                return self._prefetched.pop(index)
        return _Lookup(self._groups(), features)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        weights = features.weights_or_none() if self._is_weighted else None
        if self._is_weighted and (weights is None or weights.shape != features.values().shape):
            raise ValueError("this collection is weighted, so the batch needs a weight for each id")
        modules = list(self.embedding_bags.values())
        for module in modules:
            module._check_use()
        if torch.is_grad_enabled():
            self._versions_in_use = [module.table._version for module in modules]
            if may_be_recomputing():
                for module in modules:
                    module._expect_nested_backward()
        lookup = self._lookup_of(features)
        lookup.finish(modules)
        pooled = []
        for each in lookup.groups:
            rows = _Rows.apply(each, features.values().device, *(module._leaf for module in each.group.modules))
            if rows.grad_fn is not None:
                for module, (accumulator, _) in zip(each.group.modules, rows.grad_fn.next_functions):
                    if accumulator is not None:
                        module._follow(accumulator)
            pooled.append(each.pool(rows, weights))
        return KeyedTensor(self._keys, self._widths, pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1))
