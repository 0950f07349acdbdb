/*
 * Both ends of the control protocol. The input is a script that connects, speaks, hangs up and moves the clock. Nodes
 * can also answer the scheduler properly, so that short inputs reach running jobs and every phase of a checkpoint.
 */
#include "cluster/member/internal.h"
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	NODES = 8,
	MOST_STEPS = 400,
	MOST_OWED = 32
};

#define SECOND UINT64_C(1000000000)

struct script {
	const uint8_t *next;
	size_t left;
};

struct node {
	struct ps_control_peer *peer;
	struct ps_bytes owed; /* Proper answers, not yet given. */
};

struct world {
	struct script script;
	struct ps_scheduler *scheduler;
	struct node nodes[NODES];
	struct ps_disk_job *disk;
	uint64_t now_ns;
};

static uint8_t take(struct script *script)
{
	return script->left ? (script->left--, *script->next++) : 0;
}

static uint32_t take_small_or_any(struct script *script)
{
	uint8_t byte = take(script);

	return byte < 250 ? byte % 8 : byte == 250 ? 100000 : UINT32_MAX;
}

static size_t take_bytes(struct script *script, const void **data)
{
	size_t bytes = take(script);

	bytes = bytes < script->left ? bytes : script->left;
	*data = script->next;
	script->next += bytes;
	script->left -= bytes;
	return bytes;
}

static struct ps_message take_message(struct script *script)
{
	struct ps_message message = {.type = take(script) % PS_MESSAGE_TYPES};

	message.id = take(script);
	message.status = (int32_t)take(script) - 128;
	message.role = take_small_or_any(script);
	message.rank = take_small_or_any(script);
	message.number = (uint64_t)(int64_t)(int32_t)take_small_or_any(script);
	message.bytes = take_bytes(script, &message.body);
	return message;
}

static struct ps_table_spec take_spec(struct script *script)
{
	uint8_t choice = take(script);
	struct ps_table_spec spec = {.name = {(char)('a' + choice % 4)}};

	spec.options = (struct til_ps_table_options){
	        .size = sizeof(spec.options), .length = 1 + (choice >> 2 & 1), .consistency = choice >> 3 & 1};
	return spec;
}

/* The scheduler's end */

static void owe_receipts(struct node *node)
{
	const struct ps_partition_map *map = node->peer->scheduler->map;
	struct ps_bytes body = {0};

	for (uint32_t shard = 0; shard < map->count; shard++) {
		const char *receipt = ps_is_primary(&map->shards[shard], node->peer->host) ? "r" : "";

		ps_bytes_append(&body, receipt, strlen(receipt) + 1);
	}
	ps_message_put_body(&node->owed, (struct ps_message){.type = PS_WRITTEN}, &body);
}

static void owe_answer(struct node *node, const struct ps_message *order)
{
	struct ps_message answer = {.id = order->id, .role = order->role, .rank = order->rank, .number = order->number};
	static const enum ps_message_type answers[PS_MESSAGE_TYPES] = {
	        [PS_WELCOME] = PS_START, [PS_PRESENCE] = PS_PRESENCE_SEEN, [PS_MAKE_TABLE] = PS_TABLE_MADE,
	        [PS_HOLD] = PS_HELD,     [PS_ADVANCE] = PS_REACHED,        [PS_CUT] = PS_CUT_DONE,
	};

	answer.type = answers[order->type];
	if (!answer.type || (order->type == PS_PRESENCE && !order->id) ||
	    ps_bytes_size(&node->owed) > MOST_OWED * PS_HEADER_BYTES)
		return;
	ps_message_put(&node->owed, &answer);
	if (order->type == PS_CUT)
		owe_receipts(node);
}

static void hang_up(struct world *world, struct node *node)
{
	if (node->peer)
		ps_scheduler_lose(world->scheduler, node->peer, world->now_ns);
	node->peer = NULL;
	ps_bytes_free(&node->owed);
}

/* Whatever it was told, the scheduler sends only whole messages and never asks to be woken in the past. */
static void collect_output(struct world *world)
{
	struct ps_message message;

	if (ps_scheduler_tick(world->scheduler, world->now_ns) <= world->now_ns)
		abort();
	for (struct node *node; (node = ps_scheduler_take_pending(world->scheduler));) {
		struct ps_bytes *out = ps_control_peer_output(node->peer);

		while (ps_bytes_size(out)) {
			if (ps_message_peek(out, PS_MAX_MAIL, &message) != 1)
				abort();
			owe_answer(node, &message);
			ps_bytes_consume(out, PS_HEADER_BYTES + message.bytes);
		}
		if (ps_control_peer_is_closing(node->peer))
			hang_up(world, node);
	}
}

static void say(struct world *world, struct node *node, const struct ps_message *message)
{
	struct ps_bytes frame = {0};

	ps_message_put(&frame, message);
	if (node->peer)
		ps_scheduler_receive(world->scheduler, node->peer, frame.data, frame.end, world->now_ns);
	ps_bytes_free(&frame);
}

static void say_body(struct world *world, struct node *node, struct ps_message message, struct ps_bytes *body)
{
	uint8_t at = take(&world->script);

	if (at >= 128)
		body->data[(at - 128) % body->end] ^= take(&world->script);
	message.body = body->data;
	message.bytes = body->end;
	say(world, node, &message);
	ps_bytes_free(body);
}

static void greet(struct world *world, struct node *node)
{
	struct ps_control_hello hello = {.workers = PS_ANY_RANK,
	                                 .servers = PS_ANY_RANK,
	                                 .lcores = 1,
	                                 .replicas = 1,
	                                 .join_timeout_ns = 60 * SECOND};
	uint8_t choice = take(&world->script);
	struct ps_bytes body = {0};

	hello.roles = choice % 8 ? choice % 8 : TIL_PS_READER;
	hello.rank = choice & 8 ? (uint32_t)choice >> 4 & 3 : PS_ANY_RANK;
	if (!node->peer)
		node->peer = ps_scheduler_accept(world->scheduler, choice & 64 ? "192.0.2.1" : "", node);
	ps_code_hello(&(struct ps_codec){.out = &body}, &hello);
	say_body(world, node,
	         (struct ps_message){.type = PS_HELLO, .id = PS_CONTROL_MAGIC, .number = PS_CONTROL_VERSION}, &body);
}

static void open_table(struct world *world, struct node *node)
{
	struct ps_table_spec spec = take_spec(&world->script);
	struct ps_bytes body = {0};

	ps_code_spec(&(struct ps_codec){.out = &body}, &spec);
	say_body(world, node, (struct ps_message){.type = PS_OPEN_TABLE}, &body);
}

static void answer(struct world *world, struct node *node, int status)
{
	struct ps_message message;

	if (ps_message_peek(&node->owed, PS_MAX_SHORT_BODY, &message) <= 0)
		return;
	message.status = status;
	say(world, node, &message);
	ps_bytes_consume(&node->owed, PS_HEADER_BYTES + message.bytes);
}

static void find_checkpoint(struct script *script, struct ps_checkpoint_summary *summary)
{
	*summary = (struct ps_checkpoint_summary){.number = 1, .worker_count = take(script) % 4, .table_count = 2};
	summary->positions = calloc(4, sizeof(*summary->positions));
	summary->tables = calloc(2, sizeof(*summary->tables));
	summary->tables[0] = take_spec(script);
	summary->tables[1] = take_spec(script);
}

static void finish_disk_job(struct world *world)
{
	uint8_t choice = take(&world->script);
	struct ps_disk_job *job = world->disk;

	if (!job)
		return;
	job->status = choice % 8 == 7 ? -EIO : 0;
	if (job->task == PS_DISK_FIND_NEWEST && choice % 2 == 0)
		find_checkpoint(&world->script, &job->summary);
	/* A checkpoint is never made whole without every shard. */
	for (uint32_t shard = 0; job->task == PS_DISK_COMMIT && shard < job->shard_count; shard++)
		if (!job->receipts[shard])
			abort();
	world->disk = NULL;
	ps_scheduler_disk_done(world->scheduler, world->now_ns);
}

static void pass_time(struct world *world)
{
	world->now_ns += take(&world->script) * SECOND * (take(&world->script) == 255 ? 100 : 1);
}

static void play_step(struct world *world)
{
	uint8_t choice = take(&world->script);
	struct node *node = &world->nodes[choice % NODES];
	struct ps_message message = {.id = 1, .role = TIL_PS_WORKER, .number = 50 * SECOND};
	const void *bytes;

	switch (choice / NODES % 16) {
	case 0:
		greet(world, node);
		break;
	case 1:
		hang_up(world, node);
		break;
	case 2:
		message = take_message(&world->script);
		say(world, node, &message);
		break;
	case 3:
		message.bytes = take_bytes(&world->script, &bytes);
		if (node->peer)
			ps_scheduler_receive(world->scheduler, node->peer, bytes, message.bytes, world->now_ns);
		break;
	case 4:
		open_table(world, node);
		break;
	case 5:
		if (choice & 128 && node == world->nodes)
			ps_scheduler_save_and_stop(world->scheduler);
		if (choice & 128 && node > world->nodes)
			ps_scheduler_give_up_on(world->scheduler, choice % NODES - 1, world->now_ns);
		pass_time(world);
		break;
	case 6:
		finish_disk_job(world);
		break;
	case 7:
		answer(world, node, choice & 128 ? -EIO : 0);
		break;
	case 8:
	case 9:
	case 10:
		message.type = (enum ps_message_type[]){PS_BARRIER, PS_CHECKPOINT, PS_LEAVE}[choice / NODES % 16 - 8];
		message.status = choice >> 7;
		say(world, node, &message);
		break;
	default:
		for (node = world->nodes; node < world->nodes + NODES; node++)
			answer(world, node, 0);
	}
}

static void fuzz_scheduler(struct script script)
{
	uint8_t shape = take(&script);
	struct ps_scheduler_config config = {.workers = shape % 4 ? shape % 4u : PS_ANY_RANK,
	                                     .servers = (shape >> 2 & 3) % 3,
	                                     .replicas = 1,
	                                     .max_workers = 4,
	                                     .timeout_ns = 100 * SECOND,
	                                     .join_timeout_ns = 60 * SECOND,
	                                     .heartbeat_timeout_ns = (shape & 128 ? 5 : 100000) * SECOND,
	                                     .slow_warning_ns = 10 * SECOND,
	                                     .checkpoints = {.dir = {shape & 16 ? '/' : 0},
	                                                     .every_ns = shape & 32 ? SECOND : 0,
	                                                     .timeout_ns = 20 * SECOND}};
	struct world world = {.script = script};

	config.max_readers = 2;
	config.elastic = shape & 64 && config.servers;
	world.scheduler = ps_scheduler_new(&config, 0);
	for (int step = 0; step < MOST_STEPS && world.script.left; step++) {
		play_step(&world);
		collect_output(&world);
		struct ps_disk_job *job = ps_scheduler_take_disk_job(world.scheduler);

		if (job && world.disk)
			abort();
		world.disk = job ? job : world.disk;
	}
	for (int node = 0; node < NODES; node++)
		ps_bytes_free(&world.nodes[node].owed);
	ps_scheduler_free(world.scheduler);
}

/* A member's end */

static void ignore_failure(void *context, const char *why)
{
	(void)context, (void)why;
}

static void check_presence(void *member, uint32_t rank, enum ps_presence presence, uint32_t incarnation)
{
	(void)incarnation;
	if (rank >= ps_member_info(member)->worker_capacity + ps_member_info(member)->reader_capacity ||
	    presence > PS_WORKER_DIED)
		abort();
}

static void hold(void *member, uint32_t order)
{
	ps_member_checkpoint_held(member, order, 1, NULL, 0);
}

static void advance(void *member, uint32_t order, uint64_t step, const void *rounds, size_t count)
{
	ps_member_checkpoint_reached(member, order, count ? ps_round_at(rounds, count - 1).number : step, true, NULL,
	                             0);
}

static void release(void *context)
{
	(void)context;
}

static void put_greeting(struct script *script, struct ps_bytes *stream)
{
	struct ps_control_welcome welcome = {.membership = {.worker_count = 2,
	                                                    .worker_capacity = 4,
	                                                    .reader_capacity = 2,
	                                                    .server_count = 1,
	                                                    .host_capacity = 1,
	                                                    .lcores = 1}};
	struct ps_host host = {.endpoint_address = "address", .lcores = 1};
	struct ps_partition_map *map = calloc(1, ps_map_bytes(1));
	struct ps_bytes body = {0};
	uint8_t at = take(script);

	ps_message_put(stream, &(struct ps_message){.type = PS_ACCEPTED, .number = 100 * SECOND});
	map->count = 1;
	ps_code_welcome(&(struct ps_codec){.out = &body}, &welcome);
	ps_code_map(&(struct ps_codec){.out = &body}, &map, 1);
	ps_message_put_body(stream, (struct ps_message){.type = PS_WELCOME}, &body);
	ps_code_host(&(struct ps_codec){.out = &body}, &host);
	ps_code_map(&(struct ps_codec){.out = &body}, &map, 1);
	free(map);
	ps_message_put_body(stream, (struct ps_message){.type = PS_MAP, .rank = 1}, &body);
	stream->data[at % stream->end] ^= take(script);
}

static void fuzz_member(struct script script)
{
	struct ps_member *member = ps_member_new(&(struct ps_plan){0}, NULL);
	struct ps_bytes stream = {0};

	ps_member_connected(member, 0);
	member->started = true;
	member->events = (struct ps_member_events){member,
	                                           ignore_failure,
	                                           check_presence,
	                                           .checkpoint_hold = hold,
	                                           .checkpoint_advance = advance,
	                                           .checkpoint_release = release};
	if (take(&script))
		put_greeting(&script, &stream);
	while (script.left) {
		struct ps_message message = take_message(&script);

		if (message.type)
			ps_message_put(&stream, &message);
		else
			ps_bytes_append(&stream, message.body, message.bytes);
	}
	ps_member_receive(member, stream.data, stream.end, 0);
	ps_member_tick(member, 0);
	ps_member_lose(member, 0, 0);
	/* Only the job's end excuses a closed connection. */
	if (!member->ended && !ps_member_status(member))
		abort();
	ps_member_close(member);
	ps_bytes_free(&stream);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct script script = {data, size};

	til_log_set_level(TIL_LOG_ERROR);
	if (take(&script) % 8 == 7)
		fuzz_member(script);
	else
		fuzz_scheduler(script);
	return 0;
}
