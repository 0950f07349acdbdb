/*
 * Redis as a store of rows: 8-byte keys and binary values, looked up by pipelined MGETs through hiredis. The client
 * is as fast as hiredis allows. It busy-polls, formats its own commands, and allocates nothing for a reply.
 */
#include "systems/systems.h"
#include "workloads/lookup.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef BENCH_HAS_HIREDIS
#include <hiredis/hiredis.h>

#define CONNECT_TIMEOUT_NS (30000 * MILLISECOND)

/* Keys in one MGET. With fewer, the server works on one while the client sends the next and parses the last. */
static const unsigned command_sizes[] = {1024, 256, 128, 64, 32};

static redisContext *redis;
static char *next_row;

static const char *lacks(void)
{
	char *path = strdup(getenv("PATH") ? getenv("PATH") : ""), *rest, program[4096];
	bool found = false;

	for (char *folder = path ? strtok_r(path, ":", &rest) : NULL; folder; folder = strtok_r(NULL, ":", &rest)) {
		snprintf(program, sizeof(program), "%s/redis-server", folder);
		found |= !access(program, X_OK);
	}
	free(path);
	return found ? NULL : "redis-server is not installed";
}

/* It listens only in the benchmark's own network namespace. */
static void serve(void)
{
	char port[8];

	snprintf(port, sizeof(port), "%u", node.ports[0]);
	execlp("redis-server", "redis-server", "--bind", node.host, "--port", port, "--protected-mode", "no", "--dir",
	       node.folder, "--save", "", "--appendonly", "no", "--disable-thp", "no", "--latency-tracking", "no",
	       "--slowlog-log-slower-than", "-1", "--logfile", "/dev/null", NULL);
	node_die("cannot run redis-server: %s", strerror(errno));
}

static void check(int status)
{
	if (status != REDIS_OK)
		node_die("%s", redis->errstr);
}

static void *take_string(const redisReadTask *task, char *text, size_t bytes)
{
	if (task->type == REDIS_REPLY_ERROR)
		node_die("the server answered: %.*s", (int)bytes, text);
	if (task->type == REDIS_REPLY_STRING && bytes == LOOKUP_ROW_BYTES)
		next_row = mempcpy(next_row, text, LOOKUP_ROW_BYTES);
	return text;
}

static char *put_argument(char *at, const char *length, const void *data, size_t bytes)
{
	return mempcpy(mempcpy(mempcpy(at, length, strlen(length)), data, bytes), "\r\n", 2);
}

/* Send an MGET or, with @rows, an MSET. */
static void send_command(const uint64_t *ids, size_t count, const float *rows)
{
	static char command[BATCH_IDS * (LOOKUP_ROW_BYTES + 32)];
	char *at = command + sprintf(command, "*%zu\r\n$4\r\n%s\r\n", 1 + count * (rows ? 2 : 1), rows ? "MSET" : "MGET");

	for (size_t i = 0; i < count; i++) {
		at = put_argument(at, "$8\r\n", &ids[i], sizeof(*ids));
		if (rows)
			at = put_argument(at, "$64\r\n", rows + i * ROW_LENGTH, LOOKUP_ROW_BYTES);
	}
	check(redisAppendFormattedCommand(redis, command, (size_t)(at - command)));
	for (int done = 0; !done;)
		check(redisBufferWrite(redis, &done));
}

static void await_replies(size_t count)
{
	while (count) {
		void *reply;

		check(redisGetReply(redis, &reply));
		if (reply)
			count--;
		else
			check(redisBufferRead(redis));
	}
}

static void await_server(void)
{
	for (uint64_t began = til_clock_ns();; usleep(10000)) {
		redisContext *probe = redisConnect(node.host, (int)node.ports[0]);
		bool is_up = probe && !probe->err;

		redisFree(probe);
		if (is_up)
			return;
		if (til_clock_ns() - began > CONNECT_TIMEOUT_NS)
			node_die("redis-server does not answer");
	}
}

static void connect_and_fill(void)
{
	static redisReplyObjectFunctions functions = {.createString = take_string};
	static struct batch batch;
	size_t commands = 0;

	await_server();
	redis = redisConnectNonBlock(node.host, (int)node.ports[0]);
	if (!redis || redis->err)
		node_die("cannot connect: %s", redis ? redis->errstr : "out of memory");
	redis->reader->fn = &functions;
	redis->reader->maxbuf = 0;
	for (uint64_t next = 0; next < row_count(); commands++)
		send_command(batch.ids, describe_lookup_rows(&batch, &next, 0), *batch.gradients);
	await_replies(commands);
}

static void call(struct request *request)
{
	size_t size = command_sizes[node.tuning], commands = 0;

	next_row = request->result;
	for (size_t at = 0; at < request->id_count; at += size, commands++)
		send_command(request->ids + at, til_min(request->id_count - at, size), NULL);
	await_replies(commands);
}

const struct system redis_system = {
        "redis", COUNT_OF(command_sizes), .lacks = lacks, .serve = serve, .connect = connect_and_fill, .call = call,
};
#else
static const char *lacks(void)
{
	return "tillite-bench was built without hiredis";
}

const struct system redis_system = {"redis", .lacks = lacks};
#endif
