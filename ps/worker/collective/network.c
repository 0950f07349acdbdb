/* What each kind of collective does between hosts: its rounds on the shards. */
#include "worker/collective/group.h"

/* A run of the round's elements, and where this party has them or wants them. */
struct span {
	struct ps_range range;
	char *data;
};

/* One party's view of a whole round. */
struct round {
	struct ps_collective_extension shape; /* The members that are the same for every shard. */
	size_t size;                          /* Of an element. */
	struct span body;
	struct span reply;
};

static struct ps_range intersect(struct ps_range range, struct ps_range share)
{
	struct ps_range both = {til_max(range.begin, share.begin), til_min(range.end, share.end)};

	return both.begin < both.end ? both : (struct ps_range){share.begin, share.begin};
}

static char *address_of(const struct round *round, const struct span *span, uint64_t element)
{
	return span->data + (element - span->range.begin) * round->size;
}

/* Where nothing is reduced, a party need not get back what it has sent from that very place. */
static struct ps_range without_own_bytes(const struct round *round, struct ps_range reply, struct ps_range body)
{
	if (ps_call_reduces(&round->shape.call) || body.begin == body.end || reply.begin == reply.end ||
	    address_of(round, &round->body, body.begin) != address_of(round, &round->reply, body.begin))
		return reply;
	if (body.begin == reply.begin)
		reply.begin = body.end;
	else if (body.end == reply.end)
		reply.end = body.begin;
	return reply;
}

static int send_share(const struct ps_group_op *op, const struct round *round, uint32_t shard, struct ps_range share)
{
	struct ps_subrequest *sub = ps_subrequest_create(op->request, shard, PS_OP_COLLECTIVE, (uint32_t)op->number);
	struct ps_range body = intersect(round->body.range, share);
	struct ps_range reply = without_own_bytes(round, intersect(round->reply.range, share), body);
	struct ps_collective_extension shape = round->shape;

	if (!sub)
		return -ENOMEM;
	shape.share_bytes = (share.end - share.begin) * round->size;
	shape.body_at = (body.begin - share.begin) * round->size;
	shape.reply_at = (reply.begin - share.begin) * round->size;
	shape.reply_bytes = (reply.end - reply.begin) * round->size;
	sub->header.bytes = (body.end - body.begin) * round->size;
	sub->result = NULL;
	if (sub->header.bytes)
		sub->body[0] = (struct til_ps_part){address_of(round, &round->body, body.begin), sub->header.bytes};
	if (shape.reply_bytes) {
		sub->header.flags = PS_FLAG_PULL;
		ps_subrequest_set_result(sub, address_of(round, &round->reply, reply.begin), shape.reply_bytes);
	}
	ps_subrequest_add_extension(sub, &shape, sizeof(shape));
	ps_subrequest_send(sub);
	return 0;
}

/* In a job without servers the round is on the leaders' own shards, so that no byte crosses the network twice. */
static uint32_t shard_at(const struct ps_group_op *op, uint32_t index)
{
	const struct til_ps_group *group = op->group;
	const uint32_t *starts = group->layout.starts;

	if (!group->worker->options.hosts_shard)
		return index;
	return group->ranks[group->layout
	                            .order[starts[index] + (uint32_t)op->number % (starts[index + 1] - starts[index])]];
}

static uint32_t host_of(const struct ps_group_layout *layout, uint32_t rank)
{
	uint32_t host = 0;

	for (uint32_t i = 0; layout->order[i] != rank; i++)
		host += i + 1 == layout->starts[host + 1];
	return host;
}

/* Every party goes to the meeting shard, whatever its call, so that shard sees any calls that differ. */
static int send_round(const struct ps_group_op *op, const struct round *round)
{
	const struct ps_worker_options *options = &op->group->worker->options;
	uint32_t count = options->hosts_shard ? op->group->layout.host_count : options->shard_count;
	uint32_t meeting = (uint32_t)op->number % count, first = meeting, shares = count;
	uint64_t length = ps_call_has_pairs(&op->call) ? 0 : op->call.length;
	bool has_met = false;

	/* These two have a block for each host, which is best kept on that host's shard. */
	if (op->call.kind == PS_ALLGATHER || op->call.kind == PS_REDUCE_SCATTER)
		first = 0;
	/* The root sends each byte once if only the other hosts pass shares on. */
	if (op->call.kind == PS_BROADCAST && options->hosts_shard && count > 1) {
		first = host_of(&op->group->layout, op->root) + 1;
		shares--;
	}
	for (uint32_t i = 0; i < shares; i++) {
		uint32_t index = (first + i) % count;
		struct ps_range share = ps_collective_range(length, round->size, i, shares);

		if (share.begin == share.end)
			break;
		if (send_share(op, round, shard_at(op, index), share))
			return -ENOMEM;
		has_met |= index == meeting;
	}
	return has_met ? 0 : send_share(op, round, shard_at(op, meeting), (struct ps_range){0});
}

/* The part of a reduction's result that this host's members need, and where the leader puts it. */
static struct span wanted_sums(const struct ps_group_op *op)
{
	const struct ps_group_layout *layout = &op->group->layout;
	struct ps_range range = {0, op->call.length};
	uint64_t each = op->call.length / op->group->size;

	if (op->call.kind == PS_REDUCE && ps_local_index(op->group, op->root) < 0)
		range.end = 0;
	else if (op->call.kind == PS_REDUCE_SCATTER)
		range = (struct ps_range){layout->local[0] * each, (layout->local[layout->local_count - 1] + 1) * each};
	if (layout->local_count == 1)
		return (struct span){range, op->result};
	return (struct span){range, ps_offset(ps_host_whole(op), range.begin * ps_type_size(ps_call_type(&op->call)))};
}

static int describe_reduction(struct ps_group_op *op, struct round *round)
{
	bool divides = op->call.reduction == TIL_PS_REDUCE_MEAN && !ps_host_divides(op);

	round->shape.divisor = divides ? op->group->size : 1;
	round->body = (struct span){{0, op->call.length}, ps_host_combines(op) ? ps_host_whole(op) : op->values};
	round->reply = wanted_sums(op);
	if (op->call.type != TIL_PS_FLOAT32_AS_BFLOAT16 || !op->call.length)
		return 0;
	if (ps_buffer_reserve(&op->wire, op->call.length * round->size))
		return -ENOMEM;
	ps_narrow(op->wire.data, round->body.data, op->call.length, TIL_PS_BFLOAT16);
	round->body.data = op->wire.data;
	round->reply.data = address_of(round, &round->body, round->reply.range.begin);
	return 0;
}

void ps_network_finish(const struct ps_group_op *op)
{
	if (op->call.type != TIL_PS_FLOAT32_AS_BFLOAT16 || !op->call.length)
		return;

	struct span sums = wanted_sums(op);

	ps_widen(sums.data, (const uint16_t *)op->wire.data + sums.range.begin, sums.range.end - sums.range.begin,
	         TIL_PS_BFLOAT16);
}

static void describe_allgather(const struct ps_group_op *op, struct round *round)
{
	const struct ps_group_layout *layout = &op->group->layout;
	uint64_t each = op->call.length / op->group->size;

	round->reply = (struct span){{0, op->call.length}, ps_host_whole(op)};
	round->body.range =
	        (struct ps_range){layout->starts[layout->host] * each, layout->starts[layout->host + 1] * each};
	round->body.data = ps_host_combines(op) ? ps_offset(round->reply.data, round->body.range.begin) : op->values;
}

int ps_network_start(struct ps_group_op *op)
{
	const struct til_ps_group *group = op->group;
	struct round round = {
	        .shape = {op->call, group->id, .part = op->part, .parties = (uint16_t)group->layout.host_count,
	                  .party = (uint16_t)group->layout.host},
	        .size = ps_type_size(ps_call_wire_type(&op->call)),
	};

	if (ps_call_reduces(&op->call) && describe_reduction(op, &round))
		return -ENOMEM;
	if (op->call.kind == PS_ALLGATHER)
		describe_allgather(op, &round);
	else if (op->call.kind == PS_BROADCAST)
		*(ps_local_index(group, op->root) >= 0 ? &round.body : &round.reply) =
		        (struct span){{0, op->call.length}, op->values ? op->values : op->result};
	return send_round(op, &round);
}

/* A round of two parties on the receiver's shard. Even an empty part has one, which checks its size. */
static int start_pair(const struct ps_group_op *op, uint32_t other, bool sends)
{
	const struct til_ps_group *group = op->group;
	uint32_t from = sends ? group->rank : other, to = sends ? other : group->rank;
	struct til_ps_part part;

	if (ps_local_index(group, other) >= 0 || !ps_op_part(op, other, sends, &part))
		return 0;

	struct ps_range all = {0, part.bytes};
	struct round round = {
	        .shape = {{part.bytes, PS_PAIR, .root = group->ranks[from]},
	                  group->id,
	                  .part = PS_PART_FIRST_PAIR + from * group->size + to,
	                  .parties = 2,
	                  .party = sends},
	        .size = 1,
	};

	*(sends ? &round.body : &round.reply) = (struct span){all, part.data};
	return send_share(op, &round, ps_shard_of_receiver(group->worker, group->ranks[to]), all);
}

int ps_network_start_pairs(struct ps_group_op *op)
{
	const struct til_ps_group *group = op->group;
	int status = 0;

	/* Receives go first, so that they do not queue behind the bytes that are sent. */
	for (int sends = 0; sends < 2; sends++)
		for (uint32_t i = 1; !status && i < group->size; i++)
			status = start_pair(op, (group->rank + i) % group->size, sends);
	return status;
}

/* A cancellation follows the request on its connection, so it finds the share either open or finished. */
void ps_network_cancel(struct ps_group_op *op, uint32_t rank)
{
	struct ps_worker *worker = op->group->worker;
	struct ps_subrequest *sub;

	/* New subrequests go to the head of the list, where this loop does not meet them. */
	LIST_FOREACH (sub, &op->request->subrequests, sibling) {
		uint32_t shard = (uint32_t)(sub->conn->shard - worker->shards);
		struct ps_collective_extension shape;
		struct ps_subrequest *cancellation;

		memcpy(&shape,
		       sub->header_and_extensions + sizeof(sub->header) +
		               (sub->rx.windowed ? sizeof(struct ps_window_extension) : 0),
		       sizeof(shape));
		if (shape.cancels || (!sub->conn->connected && !worker->options.has_replicas))
			continue;
		cancellation = ps_subrequest_create(op->request, shard, PS_OP_COLLECTIVE, sub->header.target);
		if (!cancellation) {
			ps_worker_report_fatal(worker, "worker %u failed: %s", worker->options.rank, til_last_error());
			return;
		}
		shape.cancels = worker->groups.losses[rank];
		cancellation->header.count = rank;
		cancellation->result = NULL;
		ps_subrequest_add_extension(cancellation, &shape, sizeof(shape));
		ps_subrequest_send(cancellation);
	}
}
