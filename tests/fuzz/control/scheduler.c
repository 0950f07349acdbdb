/*
 * The scheduler's end. The script connects, speaks, hangs up and moves the clock. Nodes can also answer properly, so
 * that short inputs reach running jobs, failovers and every phase of a checkpoint.
 */
#include "world.h"

#include <errno.h>
#include <stdlib.h>

static struct ps_table_spec take_spec(struct script *script)
{
	uint8_t choice = take(script);
	struct ps_table_spec spec = {.name = {(char)('a' + choice % 4)}};

	spec.options = (struct til_ps_table_options){
	        .size = sizeof(spec.options), .length = 1 + (choice >> 2 & 1), .consistency = choice >> 3 & 1};
	return spec;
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

static void connect_node(struct world *world, struct node *node, const char *address)
{
	if (!node->peer)
		node->peer = ps_scheduler_accept(world->scheduler, address, node);
}

static struct ps_bytes hello_body(unsigned roles, uint32_t rank, uint32_t lcores, char machine)
{
	struct ps_control_hello hello = {.machine = {machine},
	                                 .roles = roles,
	                                 .rank = rank,
	                                 .workers = PS_ANY_RANK,
	                                 .servers = PS_ANY_RANK,
	                                 .lcores = lcores,
	                                 .join_timeout_ns = 60 * SECOND};
	struct ps_bytes body = {0};

	ps_code_hello(&(struct ps_codec){.out = &body}, &hello);
	return body;
}

static void greet(struct world *world, struct node *node, enum ps_message_type type)
{
	uint8_t choice = take(&world->script);
	uint32_t rank = choice & 8 ? (uint32_t)choice >> 4 & 3 : PS_ANY_RANK;
	struct ps_bytes body =
	        hello_body(choice % 8 ? choice % 8 : TIL_PS_READER, rank, 1 + (choice >> 7), choice & 64 ? 'b' : 'a');

	connect_node(world, node, choice & 64 ? "192.0.2.1" : "");
	say_body(world, node,
	         (struct ps_message){.type = type, .id = PS_CONTROL_MAGIC, .rank = rank, .number = PS_CONTROL_VERSION},
	         &body);
}

static void greet_properly(struct world *world, struct node *node, unsigned roles)
{
	struct ps_bytes body = hello_body(roles, PS_ANY_RANK, 1, 'a');

	connect_node(world, node, "");
	say(world, node,
	    &(struct ps_message){PS_HELLO, PS_CONTROL_MAGIC, .number = PS_CONTROL_VERSION, .body = body.data,
	                         .bytes = body.end});
	ps_bytes_free(&body);
}

/* Random greetings would seldom make up a job with replicas. */
static void gather_replicated_job(struct world *world)
{
	static const unsigned roles[] = {TIL_PS_SCHEDULER, TIL_PS_SERVER, TIL_PS_SERVER, TIL_PS_SERVER, TIL_PS_WORKER};

	for (size_t i = 0; i < sizeof(roles) / sizeof(roles[0]); i++)
		greet_properly(world, &world->nodes[i], roles[i]);
}

static void rejoin(struct world *world, struct node *node)
{
	static const enum ps_message_type parts[] = {PS_WELCOME, PS_MAP, PS_PRESENCE, PS_MAKE_TABLE};
	struct ps_bytes body = {0}, stream = {0};
	struct ps_control_welcome welcome;
	struct ps_message message;

	ps_message_peek(&node->kept[PS_WELCOME], PS_MAX_MAIL, &message);
	struct ps_codec codec = ps_codec_reading(&message);
	const struct ps_membership *info = &welcome.membership;

	ps_code_welcome(&codec, &welcome);
	ps_code_hello(&(struct ps_codec){.out = &body}, &node->hello);
	ps_bytes_append(&body, info->token, PS_TOKEN_BYTES);
	message = (struct ps_message){PS_REJOIN, PS_CONTROL_MAGIC, (int32_t)info->incarnation,
	                              .number = PS_CONTROL_VERSION};
	message.rank =
	        info->is_reader ? info->reader_rank : (uint32_t)(info->host >= 0 ? info->host : info->worker_rank);
	ps_message_put_body(&stream, message, &body);
	for (size_t i = 0; i < sizeof(parts) / sizeof(parts[0]); i++) {
		ps_bytes_append(&stream, node->kept[parts[i]].data, node->kept[parts[i]].end);
		if (parts[i] == PS_WELCOME)
			ps_message_put_text(&stream, (struct ps_message){.type = PS_START}, "address");
	}
	ps_message_put(&stream, &(struct ps_message){.type = PS_VIEW_END,
	                                             .body = &(struct ps_barrier_counts){{0}},
	                                             .bytes = sizeof(struct ps_barrier_counts)});
	uint8_t at = take(&world->script);

	if (at >= 192) {
		stream.data[(at * 256u + take(&world->script)) % stream.end] ^= take(&world->script);
		world->has_lied = true;
	}
	connect_node(world, node, "");
	ps_scheduler_receive(world->scheduler, node->peer, stream.data, stream.end, world->now_ns);
	ps_bytes_free(&stream);
}

/* The scheduler dies and is started again. Some of its nodes come back. */
static void restart(struct world *world)
{
	struct ps_scheduler_config config = world->scheduler->config;
	uint8_t absent = take(&world->script);

	if (config.replicas == 1)
		return;
	ps_scheduler_free(world->scheduler);
	world->scheduler = ps_scheduler_new(&config, world->now_ns);
	world->disk = NULL;
	for (struct node *node = world->nodes; node < world->nodes + NODES; node++) {
		node->peer = NULL;
		ps_bytes_free(&node->owed);
		if (node == world->nodes || !node->kept[PS_WELCOME].end || absent >> (node - world->nodes) & 1)
			forget(node);
		if (node == world->nodes)
			greet_properly(world, node, TIL_PS_SCHEDULER);
		else if (node->kept[PS_WELCOME].end)
			rejoin(world, node);
	}
}

/* Any report about the present copy of a shard, repeated for as long as an outage must last. */
static void complain(struct world *world, struct node *node)
{
	const struct ps_partition_map *map = world->scheduler->map;
	uint8_t choice = take(&world->script);
	struct ps_message report = {.type = PS_SHARD_REPORT, .status = choice % 8 % 6};

	if (!map)
		return;
	report.rank = choice / 8 % map->count;
	const struct ps_partition *shard = &map->shards[report.rank];

	if (report.status >= PS_PRIMARY_UNREACHABLE)
		report.number = shard->primary_epoch;
	else
		report.number = choice & 64 ? shard->successor_epoch : shard->backup_epoch;
	say(world, node, &report);
	world->now_ns += choice & 128 ? 2 * SECOND : 0;
	say(world, node, &report);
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
	if (message.type != PS_SHARD_REPORT)
		message.status = status;
	else if (status)
		message.status = PS_BACKUP_FAILED;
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
		greet(world, node, PS_HELLO);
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
	case 11:
		if (choice & 128)
			greet(world, node, PS_DRAIN);
		else
			complain(world, node);
		break;
	case 12:
		if (choice & 128)
			restart(world);
		else
			answer(world, node, 0);
		break;
	default:
		for (node = world->nodes; node < world->nodes + NODES; node++)
			answer(world, node, 0);
	}
}

void fuzz_scheduler(struct script script, bool has_replicas)
{
	uint8_t shape = take(&script);
	struct ps_scheduler_config config = {.workers = shape % 4 ? shape % 4u : PS_ANY_RANK,
	                                     .servers = (shape >> 2 & 3) % 3,
	                                     .replicas = 1,
	                                     .max_workers = 4,
	                                     .timeout_ns = 100 * SECOND,
	                                     .join_timeout_ns = 60 * SECOND,
	                                     .heartbeat_timeout_ns = (shape & 128 ? 5 : 100000) * SECOND,
	                                     .failover_timeout_ns = SECOND,
	                                     .slow_warning_ns = 10 * SECOND,
	                                     .checkpoints = {.dir = {shape & 16 ? '/' : 0},
	                                                     .every_ns = shape & 32 ? SECOND : 0,
	                                                     .timeout_ns = 20 * SECOND}};
	struct world world = {.script = script};

	config.max_readers = 2;
	if (has_replicas) {
		config.workers = 1 + (shape & 1);
		config.servers = 3;
		config.replicas = 2;
	}
	config.elastic = shape & 64 && config.servers;
	world.scheduler = ps_scheduler_new(&config, 0);
	if (has_replicas)
		gather_replicated_job(&world);
	for (int step = 0; step < MOST_STEPS && world.script.left; step++) {
		play_step(&world);
		collect_output(&world);
		struct ps_disk_job *job = ps_scheduler_take_disk_job(world.scheduler);

		if (job && world.disk)
			abort();
		world.disk = job ? job : world.disk;
	}
	for (int node = 0; node < NODES; node++)
		forget(&world.nodes[node]);
	ps_scheduler_free(world.scheduler);
}
