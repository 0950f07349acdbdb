/*
 * Redis as a store of rows: 8-byte keys and binary values, looked up by pipelined MGETs through hiredis. The client
 * is as fast as hiredis allows. It busy-polls, formats its own commands, and allocates nothing for a reply.
 */
#include "systems/systems.h"
#include "tables.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef BENCH_HAS_HIREDIS
#include <hiredis/hiredis.h>

#define CONNECT_TIMEOUT_NS (150000 * MILLISECOND)

enum {
	RDB_STRING = 0,
	RDB_LENGTH_14 = 0x40,
	RDB_LENGTH_32 = 0x80,
	RDB_RESIZE_DB = 0xfb,
	RDB_SELECT_DB = 0xfe,
	RDB_END = 0xff
};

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

/*
 * The rows are loaded from a snapshot in Redis's RDB format. It gives the number of keys first, so the hash table has
 * its final size at once, and is not still being resized while it is measured.
 */
static void write_snapshot(void)
{
	static const uint8_t start[] = {'R', 'E', 'D',           'I', 'S',           '0',          '0',
	                                '0', '9', RDB_SELECT_DB, 0,   RDB_RESIZE_DB, RDB_LENGTH_32};
	static const uint8_t end[9] = {RDB_END}; /* A checksum of 0 is not checked. */
	static struct batch batch;
	uint32_t keys = htonl((uint32_t)row_count());
	FILE *file = chdir(node.folder) ? NULL : fopen("dump.rdb", "we");

	if (!file)
		node_die("cannot write a snapshot in %s: %s", node.folder, strerror(errno));
	fwrite(start, sizeof(start), 1, file);
	fwrite(&keys, sizeof(keys), 1, file);
	fputc(0, file); /* Keys that expire. */
	for (uint64_t next = 0; next < row_count();) {
		for (size_t i = 0, count = describe_lookup_rows(&batch, &next, 0); i < count; i++) {
			struct {
				uint8_t type, key_length, key[sizeof(uint64_t)], value_length[2],
				        value[LOOKUP_ROW_BYTES];
			} entry = {RDB_STRING, sizeof(entry.key), .value_length = {RDB_LENGTH_14, sizeof(entry.value)}};

			memcpy(entry.key, &batch.ids[i], sizeof(entry.key));
			memcpy(entry.value, batch.gradients[i], sizeof(entry.value));
			fwrite(&entry, sizeof(entry), 1, file);
		}
	}
	if (fwrite(end, sizeof(end), 1, file) != 1 || fclose(file))
		node_die("cannot write a snapshot in %s: %s", node.folder, strerror(errno));
}

/* It listens only in the benchmark's own network namespace. */
static void serve(void)
{
	char port[8];

	write_snapshot();
	snprintf(port, sizeof(port), "%u", node.ports[0]);
	setenv("MALLOC_CONF", "thp:always", 0); /* Huge pages, which tillite's tables have too. */
	execlp("redis-server", "redis-server", "--bind", node.host, "--port", port, "--protected-mode", "no", "--dir",
	       node.folder, "--save", "", "--rdbchecksum", "no", "--appendonly", "no", "--disable-thp", "no",
	       "--latency-tracking", "no", "--slowlog-log-slower-than", "-1", "--logfile", "/dev/null", NULL);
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

static void send_mget(const uint64_t *ids, size_t count)
{
	static char command[32 + BATCH_IDS * sizeof("$8\r\n12345678\r\n")];
	char *at = command + sprintf(command, "*%zu\r\n$4\r\nMGET\r\n", 1 + count);

	for (size_t i = 0; i < count; i++)
		at = mempcpy(mempcpy(mempcpy(at, "$8\r\n", 4), &ids[i], sizeof(*ids)), "\r\n", 2);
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
	for (uint64_t began = til_clock_ns();; usleep(50000)) {
		redisContext *probe = redisConnect(node.host, (int)node.ports[0]);
		redisReply *reply = probe && !probe->err ? redisCommand(probe, "DBSIZE") : NULL;
		bool is_up = reply && reply->type == REDIS_REPLY_INTEGER;

		freeReplyObject(reply);
		redisFree(probe);
		if (is_up)
			return;
		if (til_clock_ns() - began > CONNECT_TIMEOUT_NS)
			node_die("redis-server does not answer");
	}
}

static void open_connection(void)
{
	static redisReplyObjectFunctions functions = {.createString = take_string};

	await_server();
	redis = redisConnectNonBlock(node.host, (int)node.ports[0]);
	if (!redis || redis->err)
		node_die("cannot connect: %s", redis ? redis->errstr : "out of memory");
	redis->reader->fn = &functions;
	redis->reader->maxbuf = 0;
}

static void call(struct request *request)
{
	size_t size = command_sizes[node.tuning], commands = 0;

	next_row = request->result;
	for (size_t at = 0; at < request->id_count; at += size, commands++)
		send_mget(request->ids + at, til_min(request->id_count - at, size));
	await_replies(commands);
}

const struct system redis_system = {
        "redis", COUNT_OF(command_sizes), .lacks = lacks, .serve = serve, .connect = open_connection, .call = call,
};
#else
static const char *lacks(void)
{
	return "tillite-bench was built without hiredis";
}

const struct system redis_system = {"redis", .lacks = lacks};
#endif
