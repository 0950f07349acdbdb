#include "rig.h"

#include <stdlib.h>

struct rig rig;

struct ps_scheduler_config config_for(uint32_t workers, uint32_t servers)
{
	return (struct ps_scheduler_config){.workers = workers,
	                                    .servers = servers,
	                                    .replicas = 1,
	                                    .timeout_ns = 100 * SECOND,
	                                    .join_timeout_ns = 60 * SECOND,
	                                    .heartbeat_timeout_ns = 5 * SECOND,
	                                    .failover_timeout_ns = SECOND,
	                                    .slow_warning_ns = 10 * SECOND,
	                                    .checkpoints = {.timeout_ns = 20 * SECOND, .keep = 2}};
}

void rig_open(const struct ps_scheduler_config *config)
{
	til_log_set_level(TIL_LOG_ERROR);
	rig = (struct rig){.scheduler = ps_scheduler_new(config, 0)};
}

void rig_close(void)
{
	for (int i = 0; i < rig.node_count; i++) {
		ps_bytes_free(&rig.nodes[i]->inbox);
		free(rig.nodes[i]->body);
		free(rig.nodes[i]->map);
		free(rig.nodes[i]);
	}
	if (rig.scheduler)
		ps_scheduler_free(rig.scheduler);
	rig = (struct rig){0};
}

static uint64_t deliver(void)
{
	uint64_t next_ns = ps_scheduler_tick(rig.scheduler, rig.now_ns);

	for (struct node *node; (node = ps_scheduler_take_pending(rig.scheduler));) {
		struct ps_bytes *out = ps_control_peer_output(node->peer);

		if (ps_bytes_size(out)) {
			ps_bytes_append(&node->inbox, out->data + out->begin, ps_bytes_size(out));
			ps_bytes_consume(out, ps_bytes_size(out));
		}
		if (ps_control_peer_is_closing(node->peer)) {
			ps_scheduler_lose(rig.scheduler, node->peer, rig.now_ns);
			node->peer = NULL;
		}
	}
	return next_ns;
}

void rig_wait(uint64_t ns)
{
	for (uint64_t end_ns = rig.now_ns + ns; rig.now_ns < end_ns;) {
		uint64_t next_ns = deliver();

		cr_assert_gt(next_ns, rig.now_ns, "the scheduler would spin");
		rig.now_ns = next_ns < end_ns ? next_ns : end_ns;
		deliver();
		for (int i = 0; i < rig.node_count; i++)
			if (rig.nodes[i]->peer && !rig.nodes[i]->silent)
				say(rig.nodes[i], (struct ps_message){.type = PS_HEARTBEAT});
	}
}

struct ps_control_hello hello_for(unsigned roles, uint32_t rank)
{
	return (struct ps_control_hello){.hostname = "node7",
	                                 .machine = "one",
	                                 .pid = 100 + (uint32_t)rig.node_count,
	                                 .roles = roles,
	                                 .rank = rank,
	                                 .workers = PS_ANY_RANK,
	                                 .servers = PS_ANY_RANK,
	                                 .lcores = 1,
	                                 .join_timeout_ns = 60 * SECOND};
}

struct node *connect_node(void)
{
	struct node *node = calloc(1, sizeof(*node));

	node->peer = ps_scheduler_accept(rig.scheduler, "", node);
	return rig.nodes[rig.node_count++] = node;
}

void say_bytes(struct node *node, const void *data, size_t bytes)
{
	cr_assert(node->peer, "the scheduler has hung up");
	ps_scheduler_receive(rig.scheduler, node->peer, data, bytes, rig.now_ns);
	deliver();
}

void say(struct node *node, struct ps_message message)
{
	struct ps_bytes frame = {0};

	ps_message_put(&frame, &message);
	say_bytes(node, frame.data, frame.end);
	ps_bytes_free(&frame);
}

struct node *greet(struct ps_control_hello hello)
{
	struct node *node = connect_node();
	struct ps_bytes body = {0};

	ps_code_hello(&(struct ps_codec){.out = &body}, &hello);
	say(node, (struct ps_message){.type = PS_HELLO,
	                              .id = PS_CONTROL_MAGIC,
	                              .number = PS_CONTROL_VERSION,
	                              .body = body.data,
	                              .bytes = body.end});
	ps_bytes_free(&body);
	return node;
}

void hang_up(struct node *node)
{
	ps_scheduler_lose(rig.scheduler, node->peer, rig.now_ns);
	node->peer = NULL;
	deliver();
}

static bool take_message(struct node *node)
{
	while (ps_message_peek(&node->inbox, PS_MAX_MAIL, &node->last) > 0) {
		free(node->body);
		node->body = malloc(node->last.bytes + 1);
		node->last.body = memcpy(node->body, node->last.body, node->last.bytes);
		ps_message_text(&node->last, node->text, sizeof(node->text));
		ps_bytes_consume(&node->inbox, PS_HEADER_BYTES + node->last.bytes);
		if (node->last.type != PS_HEARTBEAT)
			return true;
	}
	return false;
}

const struct ps_message *expect(struct node *node, enum ps_message_type type)
{
	cr_assert(take_message(node), "no message came, where one of type %d should", type);
	cr_assert_eq(node->last.type, type, "a message of type %u came instead of %d: %s", node->last.type, type,
	             node->text);
	return &node->last;
}

void expect_text(struct node *node, enum ps_message_type type, int status, const char *part)
{
	expect(node, type);
	cr_assert_eq(node->last.status, status, "status %d instead of %d: %s", node->last.status, status, node->text);
	cr_assert(strstr(node->text, part), "\"%s\" does not say \"%s\"", node->text, part);
}

const struct ps_membership *expect_welcome(struct node *node)
{
	expect(node, PS_ACCEPTED);
	struct ps_codec codec = ps_codec_reading(expect(node, PS_WELCOME));

	cr_assert(ps_code_welcome(&codec, &node->welcome), "the welcome is malformed");
	cr_assert(ps_code_map(&codec, &node->map, node->welcome.membership.host_capacity), "its map is malformed");
	return &node->welcome.membership;
}

const struct ps_partition_map *expect_map(struct node *node)
{
	struct ps_codec codec = ps_codec_reading(expect(node, PS_MAP));

	cr_assert_leq(node->last.rank, RIG_SERVERS);
	for (uint32_t rank = 0; rank < node->last.rank; rank++)
		ps_code_host(&codec, &node->hosts[rank]);
	free(node->map);
	cr_assert(ps_code_map(&codec, &node->map, node->last.rank), "the map is malformed");
	return node->map;
}

uint32_t next_type(struct node *node)
{
	struct ps_message message;

	while (ps_message_peek(&node->inbox, PS_MAX_MAIL, &message) > 0) {
		if (message.type != PS_HEARTBEAT)
			return message.type;
		ps_bytes_consume(&node->inbox, PS_HEADER_BYTES);
	}
	return 0;
}

void expect_nothing(struct node *node)
{
	cr_assert_not(take_message(node), "a message of type %u came: %s", node->last.type, node->text);
}

void rig_gather(const struct ps_scheduler_config *config)
{
	rig_open(config);
	if (config->replicas > 1)
		greet(hello_for(TIL_PS_SCHEDULER, PS_ANY_RANK));
	while (rig.server_count < (int)config->servers) {
		rig.servers[rig.server_count] = greet(hello_for(TIL_PS_SERVER, (uint32_t)rig.server_count));
		rig.server_count++;
	}
	while (rig.worker_count < (int)config->workers) {
		rig.workers[rig.worker_count] = greet(hello_for(TIL_PS_WORKER, (uint32_t)rig.worker_count));
		rig.worker_count++;
	}
}

void rig_start(void)
{
	for (int i = 0; i < rig.node_count; i++) {
		expect_welcome(rig.nodes[i]);
		say(rig.nodes[i], (struct ps_message){.type = PS_START, .body = "address", .bytes = 7});
	}
	for (int i = 0; i < rig.node_count; i++)
		expect(rig.nodes[i], PS_MAP);
}

void rig_run(const struct ps_scheduler_config *config)
{
	rig_gather(config);
	if (*config->checkpoints.dir) {
		expect_disk(PS_DISK_FIND_NEWEST);
		finish_disk(0, "");
	}
	rig_start();
}

void confirm_presence(uint32_t rank, enum ps_presence presence)
{
	for (int i = rig.node_count; i--;) {
		struct node *node = rig.nodes[i];

		if (!node->peer)
			continue;
		const struct ps_message *news = expect(node, PS_PRESENCE);

		cr_assert(news->rank == rank && news->number == presence, "the news is of another change");
		if (news->id)
			say(node, (struct ps_message){.type = PS_PRESENCE_SEEN, .rank = rank});
	}
}

void leave(uint32_t rank)
{
	say(rig.workers[rank], (struct ps_message){.type = PS_LEAVE, .id = 1});
	confirm_presence(rank, PS_WORKER_LEFT);
	expect_text(rig.workers[rank], PS_REPLY, 0, "");
}

struct ps_table_spec dense_spec(const char *name, uint64_t length, enum til_ps_consistency consistency)
{
	struct til_ps_table_options options = {
	        .size = sizeof(options), .name = name, .length = length, .consistency = consistency};
	struct ps_table_spec spec;

	cr_assert_eq(ps_spec_from_options(&options, &spec), 0, "%s", til_last_error());
	return spec;
}

void ask_for_table(struct node *node, struct ps_table_spec spec)
{
	struct ps_bytes body = {0};

	ps_code_spec(&(struct ps_codec){.out = &body}, &spec);
	say(node, (struct ps_message){.type = PS_OPEN_TABLE, .id = 1, .body = body.data, .bytes = body.end});
	ps_bytes_free(&body);
}

void open_table(struct ps_table_spec spec)
{
	ask_for_table(rig.workers[0], spec);
	for (int i = 0; i < rig.server_count; i++)
		say(rig.servers[i], (struct ps_message){.type = PS_TABLE_MADE,
		                                        .number = expect(rig.servers[i], PS_MAKE_TABLE)->number});
	cr_assert_geq(expect(rig.workers[0], PS_REPLY)->status, 0, "%s", rig.workers[0]->text);
}

void send_receipts(struct node *server, const char *receipt)
{
	struct ps_bytes body = {0};

	for (uint32_t shard = 0; shard < server->map->count; shard++) {
		const char *text =
		        ps_is_primary(&server->map->shards[shard], server->welcome.membership.host) ? receipt : "";

		ps_bytes_append(&body, text, strlen(text) + 1);
	}
	say(server, (struct ps_message){.type = PS_WRITTEN, .body = body.data, .bytes = body.end});
	ps_bytes_free(&body);
}

struct ps_disk_job *expect_disk(enum ps_disk_task task)
{
	rig.disk = ps_scheduler_take_disk_job(rig.scheduler);
	cr_assert(rig.disk, "there is no disk job");
	cr_assert_eq(rig.disk->task, task, "disk task %d instead of %d", rig.disk->task, task);
	return rig.disk;
}

void finish_disk(int status, const char *why)
{
	rig.disk->status = status;
	snprintf(rig.disk->why, sizeof(rig.disk->why), "%s", why);
	ps_scheduler_disk_done(rig.scheduler, rig.now_ns);
	deliver();
}
