/* A host's background thread, which makes tables and writes or loads checkpoints in the order that the scheduler asked.
 */
#include "cluster/member/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/background.h>

#define FREE_AGAIN_NS (20 * PS_MILLISECOND)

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

	for (uint32_t shard = 0; shard < member->first_map->count; shard++) {
		const char *receipt = receipts[shard] ? receipts[shard] : "";

		ps_bytes_append(&body, receipt, strlen(receipt) + 1);
		free(receipts[shard]);
	}
	if (body.broken)
		status = til_fail(-ENOMEM, "no memory for the receipts");
	if (status >= 0)
		ps_control_send(member, &(struct ps_message){.type = PS_WRITTEN, .body = body.data, .bytes = body.end});
	ps_bytes_free(&body);
	return status;
}

static void save(struct ps_member *member, uint64_t number, uint64_t parent, uint32_t tables)
{
	char **receipts = calloc(member->first_map->count, sizeof(*receipts));
	int status = receipts ? member->events.checkpoint_cut(member->events.context, tables, number, parent) : -ENOMEM;

	if (!receipts)
		til_fail(status, "no memory for the receipts");
	report(member, PS_CUT_DONE, number, status);
	if (status >= 0)
		status = write_shards(member, number, receipts);
	if (status < 0)
		report(member, PS_WRITTEN, number, status);
	free(receipts);
}

static int load_checkpoint(struct ps_member *member, const struct ps_message *task)
{
	struct ps_served_table *tables = task->rank <= PS_MAX_TABLES ? calloc(task->rank + 1, sizeof(*tables)) : NULL;
	struct ps_codec codec = ps_codec_reading(task);
	int status = tables ? 0 : til_fail(-ENOMEM, "no memory for its list of tables");

	for (uint32_t i = 0; !status && i < task->rank; i++)
		status = ps_code_served_table(&codec, &tables[i])
		                 ? ps_spec_check(&tables[i].spec)
		                 : til_fail(-EPROTO, "the scheduler's table definition is malformed");
	if (!status)
		status =
		        member->events.serving_load(member->events.context, task->number, task->id, tables, task->rank);
	free(tables);
	return status;
}

static void run_task(struct ps_member *member, const struct ps_message *task)
{
	til_background_begin(task->type == PS_CUT ? "checkpoint" : "table");
	if (task->type == PS_MAKE_TABLE) {
		make_table(member, task);
	} else if (task->type == PS_DROP_TABLE) {
		drop_table(member, task);
	} else if (task->type == PS_MAP) {
		member->events.map_work(member->events.context);
	} else if (task->type == PS_LOAD) {
		report(member, PS_LOAD_DONE, task->number, load_checkpoint(member, task));
	} else if (task->type == PS_SWITCH) {
		member->events.serving_switch(member->events.context, task->status);
		report(member, PS_LOAD_DONE, 0, 0);
	} else {
		save(member, task->number, task->id ? task->number - task->id : 0, task->rank);
	}
	til_background_end();
}

static bool free_old_tables(struct ps_member *member)
{
	if (!member->plan.hello.serves_checkpoints)
		return false;
	til_background_begin("table");

	bool some_remain = member->events.serving_free_old(member->events.context);

	til_background_end();
	return some_remain;
}

static bool is_over(const struct ps_member *member)
{
	return member->closing || member->failure;
}

void *ps_background_run(void *context)
{
	struct ps_member *member = context;
	uint64_t until_ns = TIL_NEVER;

	pthread_mutex_lock(&member->lock);
	while (!is_over(member)) {
		struct timespec until = ps_timespec(until_ns);
		struct ps_bytes tasks = member->tasks;
		struct ps_message task;

		if (!ps_bytes_size(&tasks) && til_clock_ns() < until_ns) {
			if (until_ns == TIL_NEVER)
				pthread_cond_wait(&member->tasks_changed, &member->lock);
			else
				pthread_cond_clockwait(&member->tasks_changed, &member->lock, CLOCK_MONOTONIC, &until);
			continue;
		}
		member->tasks = (struct ps_bytes){0};
		do {
			pthread_mutex_unlock(&member->lock);
			if (ps_message_peek(&tasks, PS_MAX_MAIL, &task) > 0) {
				run_task(member, &task);
				ps_bytes_consume(&tasks, PS_HEADER_BYTES + task.bytes);
			}
			until_ns = free_old_tables(member) ? til_clock_ns() + FREE_AGAIN_NS : TIL_NEVER;
			pthread_mutex_lock(&member->lock);
		} while (ps_bytes_size(&tasks) && !tasks.broken && !is_over(member));
		ps_bytes_free(&tasks);
	}
	pthread_mutex_unlock(&member->lock);
	return NULL;
}
