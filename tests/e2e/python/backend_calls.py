"""Each of torch.distributed's calls, as a function of a process group that returns what the call gave."""
import math

import torch
import torch.distributed as dist

CALLS = []


def call(function):
    def on_group(group, dtype, shape):
        ranks = dist.get_process_group_ranks(group)
        return function(group, ranks, lambda seed=0: numbers(dist.get_rank() + 10 * seed, dtype, shape))

    on_group.__name__ = function.__name__
    CALLS.append(on_group)


def numbers(seed, dtype, shape):
    """Small enough for every sum and product to be exact."""
    return torch.randint(4, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def is_gloo(group):
    return dist.get_backend(group) == "gloo"


def several(make, ranks, first=1):
    return [make(first + each) for each in range(len(ranks))]


@call
def all_reduce(group, ranks, make):
    tensors = [make(), make(1), make(2)]
    dist.all_reduce(tensors[0], group=group)
    dist.all_reduce_coalesced(tensors[1:], group=group)
    return tensors


@call
def reduce(group, ranks, make):
    dist.reduce(tensor := make(), ranks[-1], dist.ReduceOp.MAX, group)
    return tensor if dist.get_rank() == ranks[-1] else None


@call
def broadcast(group, ranks, make):
    dist.broadcast(tensor := make(), ranks[-1], group)
    return tensor


@call
def all_gather(group, ranks, make):
    apart, whole = several(make, ranks), torch.stack(several(make, ranks))
    dist.all_gather(apart, make(), group)
    dist.all_gather(list(whole), make(), group)
    single = torch.cat(apart if is_gloo(group) else several(make, ranks))
    if not is_gloo(group):
        dist.all_gather_into_tensor(single, make(), group)
    return apart, whole, single


@call
def reduce_scatter(group, ranks, make):
    inputs, from_list, from_single = several(make, ranks), make(), make()
    if is_gloo(group):
        dist.all_reduce(whole := torch.stack(inputs), group=group)
        return [whole[dist.get_rank(group)]] * 2
    dist.reduce_scatter(from_list, inputs, group=group)
    dist.reduce_scatter_tensor(from_single, torch.cat(inputs), group=group)
    return [from_list, from_single]


@call
def gather_and_scatter(group, ranks, make):
    tensors = several(make, ranks) if dist.get_rank() == ranks[-1] else None
    dist.gather(make(), tensors, ranks[-1], group)
    dist.scatter(own := make(9), tensors and tensors[::-1], ranks[-1], group)
    return tensors, own


@call
def all_to_all(group, ranks, make):
    inputs, outputs, size = several(make, ranks), several(make, ranks, 5), len(ranks)
    dist.all_to_all_single(even := torch.stack(outputs), torch.stack(inputs), group=group)
    if is_gloo(group):
        outputs = list(even)
    else:
        dist.all_to_all(outputs, inputs, group)
    # Rank a sends (a + 2b) % 3 rows to rank b.
    own = dist.get_rank(group)
    sent, received = [(own + 2 * to) % 3 for to in range(size)], [(sender + 2 * own) % 3 for sender in range(size)]
    rows = torch.stack(several(make, range(2 * size)))
    uneven = rows[:sum(received)].clone()
    if math.prod(rows.shape[1:]):
        dist.all_to_all_single(uneven, rows[:sum(sent)], received, sent, group)
    return even, outputs, uneven


@call
def point_to_point(group, ranks, make):
    if len(ranks) == 1:
        return None
    own, received = dist.get_rank(group), [make(3), make(4)]
    following, previous = ranks[(own + 1) % len(ranks)], ranks[own - 1]
    works = dist.batch_isend_irecv([dist.P2POp(dist.isend, make(tag), following, group, tag) for tag in (0, 1)]
                                   + [dist.P2POp(dist.irecv, received[tag], previous, group, tag) for tag in (1, 0)])
    for work in works:
        work.wait()
    return received
