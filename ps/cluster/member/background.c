/* A host's background thread, which makes tables and writes checkpoints in the order that the scheduler asked. */
#include "cluster/member/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/background.h>

static void report(struct ps_member *member, enum ps_message_type type, uint64_t number, int status)
{
	const char *why = status < 0 ? til_last_error() : "";

	ps_control_send(member,
	                &(struct ps_message){
	                        .type = type, .number = number, .status = status, .body = why, .bytes = strlen(why)});
}

static void make_table(struct ps_member *member, const struct ps_message *task)
{
	struct ps_codec codec = ps_codec_reading(task);
	struct ps_table_spec spec;
	int status = ps_code_spec(&codec, &spec) && task->number < PS_MAX_TABLES
	                     ? ps_spec_check(&spec)
	                     : til_fail(-EPROTO, "the scheduler's table definition is malformed");

	if (!status)
		status = member->events.create_table(member->events.context, (uint32_t)task->number, &spec,
		                                     task->status);
	report(member, PS_TABLE_MADE, task->number, status);
}

static void drop_table(struct ps_member *member, const struct ps_message *task)
{
	member->events.drop_table(member->events.context, (uint32_t)task->number);
	if (task->status)
		report(member, PS_TABLE_DROPPED, task->number, 0);
}

static int write_shards(struct ps_member *member, uint64_t number, char **receipts)
{
	int status = member->events.checkpoint_write(member->events.context, number, receipts);
	struct ps_bytes body = {0};

	for (uint32_t shard = 0; shard < member->welcome.membership.own_shards; shard++) {
		if (status >= 0)
			ps_bytes_append(&body, receipts[shard], strlen(receipts[shard]) + 1);
		free(receipts[shard]);
	}
	if (body.broken)
		status = til_fail(-ENOMEM, "no memory for the receipts");
	if (status >= 0)
		ps_control_send(member, &(struct ps_message){.type = PS_WRITTEN, .body = body.data, .bytes = body.end});
	ps_bytes_free(&body);
	return status;
}

static void save(struct ps_member *member, uint64_t number, uint32_t tables)
{
	char **receipts = calloc(member->welcome.membership.own_shards, sizeof(*receipts));
	int status = receipts ? member->events.checkpoint_cut(member->events.context, tables) : -ENOMEM;

	if (!receipts)
		til_fail(status, "no memory for the receipts");
	report(member, PS_CUT_DONE, number, status);
	if (status >= 0)
		status = write_shards(member, number, receipts);
	if (status < 0)
		report(member, PS_WRITTEN, number, status);
	free(receipts);
}

void *ps_background_run(void *context)
{
	struct ps_member *member = context;
	uint8_t body[PS_MAX_SHORT_BODY];
	struct ps_message task;

	pthread_mutex_lock(&member->lock);
	while (!member->closing && !member->failure) {
		if (ps_message_peek(&member->tasks, sizeof(body), &task) <= 0) {
			pthread_cond_wait(&member->tasks_changed, &member->lock);
			continue;
		}
		task.body = memcpy(body, task.body, task.bytes);
		ps_bytes_consume(&member->tasks, PS_HEADER_BYTES + task.bytes);
		pthread_mutex_unlock(&member->lock);
		til_background_begin(task.type == PS_MAKE_TABLE || task.type == PS_DROP_TABLE ? "table" : "checkpoint");
		if (task.type == PS_MAKE_TABLE)
			make_table(member, &task);
		else if (task.type == PS_DROP_TABLE)
			drop_table(member, &task);
		else
			save(member, task.number, task.rank);
		til_background_end();
		pthread_mutex_lock(&member->lock);
	}
	pthread_mutex_unlock(&member->lock);
	return NULL;
}
