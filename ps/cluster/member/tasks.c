/* A host's background tasks: making tables, and writing or loading checkpoints, in the order that they were asked for.
 */
#include "cluster/member/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/*
 * A queued task keeps the number of the session in its `role`, which these messages do not use. That number rises
 * whenever the scheduler is lost, and so shows which tasks came from an earlier one.
 */
bool ps_tasks_add(struct ps_member *member, const struct ps_message *message)
{
	struct ps_message task = *message;

	pthread_mutex_lock(&member->lock);
	task.role = member->rejoin.session;
	ps_message_put(&member->tasks, &task);
	if (member->view && (task.type == PS_MAKE_TABLE || task.type == PS_DROP_TABLE))
		ps_view_note_table(member->view, &task);
	bool lost = member->tasks.broken;

	pthread_cond_signal(&member->tasks_changed);
	pthread_mutex_unlock(&member->lock);
	if (lost)
		ps_member_fail(member, "no memory for the scheduler's requests", false);
	return true;
}

void ps_member_queue_map_work(struct ps_member *member)
{
	ps_tasks_add(member, &(struct ps_message){.type = PS_MAP});
}

/* A scheduler hears only of the tasks that it gave. */
static void answer(struct ps_member *member, const struct ps_message *task, const struct ps_message *message)
{
	pthread_mutex_lock(&member->lock);
	if (task->role == member->rejoin.session)
		ps_control_send_locked(member, message);
	pthread_mutex_unlock(&member->lock);
}

static void report(struct ps_member *member, const struct ps_message *task, enum ps_message_type type, int status)
{
	const char *why = status < 0 ? til_last_error() : "";

	answer(member, task,
	       &(struct ps_message){
	               .type = type, .number = task->number, .status = status, .body = why, .bytes = strlen(why)});
}

/* Adds @more to what is done of the task's table, and returns all of that. A restarted scheduler may ask again. */
static unsigned progress(struct ps_member *member, const struct ps_message *task, unsigned more)
{
	pthread_mutex_lock(&member->lock);
	struct ps_known_table *table = member->view ? ps_view_table(member->view, task->number) : NULL;
	unsigned done = table ? table->progress |= more : 0;

	pthread_mutex_unlock(&member->lock);
	return done;
}

static void make_table(struct ps_member *member, const struct ps_message *task)
{
	struct ps_codec codec = ps_codec_reading(task);
	struct ps_table_spec spec;
	int status = ps_code_spec(&codec, &spec) && task->number < PS_MAX_TABLES
	                     ? ps_spec_check(&spec)
	                     : til_fail(-EPROTO, "the scheduler's table definition is malformed");

	if (!status && !(progress(member, task, 0) & PS_TABLE_IS_MADE))
		status = member->events.create_table(member->events.context, (uint32_t)task->number, &spec,
		                                     task->status);
	progress(member, task, status < 0 ? PS_TABLE_IS_REFUSED : PS_TABLE_IS_MADE);
	report(member, task, PS_TABLE_MADE, status);
}

static bool drop_table(struct ps_member *member, const struct ps_message *task)
{
	if (!(progress(member, task, 0) & PS_TABLE_IS_DROPPED) &&
	    member->events.drop_table(member->events.context, (uint32_t)task->number, member->task_attempts) == -EAGAIN)
		return false;
	progress(member, task, PS_TABLE_IS_DROPPED);
	if (task->status)
		report(member, task, PS_TABLE_DROPPED, 0);
	return true;
}

static int write_shards(struct ps_member *member, const struct ps_message *task, char **receipts)
{
	int status = member->events.checkpoint_write(member->events.context, task->number, receipts);
	struct ps_bytes body = {0};

	for (uint32_t shard = 0; shard < member->first_map->count; shard++) {
		const char *receipt = receipts[shard] ? receipts[shard] : "";

		ps_bytes_append(&body, receipt, strlen(receipt) + 1);
		free(receipts[shard]);
	}
	if (body.broken)
		status = til_fail(-ENOMEM, "no memory for the receipts");
	if (status >= 0)
		answer(member, task, &(struct ps_message){.type = PS_WRITTEN, .body = body.data, .bytes = body.end});
	ps_bytes_free(&body);
	return status;
}

static bool is_from_lost_scheduler(struct ps_member *member, const struct ps_message *task)
{
	pthread_mutex_lock(&member->lock);
	bool is_lost = task->role != member->rejoin.session;

	pthread_mutex_unlock(&member->lock);
	return is_lost;
}

static void save(struct ps_member *member, const struct ps_message *task)
{
	uint64_t parent = task->id ? task->number - task->id : 0;
	char **receipts = calloc(member->first_map->count, sizeof(*receipts));
	int status = receipts ? member->events.checkpoint_cut(member->events.context, task->rank, task->number, parent)
	                      : -ENOMEM;

	if (!receipts)
		til_fail(status, "no memory for the receipts");
	report(member, task, PS_CUT_DONE, status);
	if (status >= 0)
		status = write_shards(member, task, receipts);
	if (status < 0)
		report(member, task, PS_WRITTEN, status);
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

/* Returns false if the task is to be run again. */
static bool run(struct ps_member *member, const struct ps_message *task)
{
	if (task->type == PS_DROP_TABLE)
		return drop_table(member, task);
	if (task->type == PS_MAP)
		return member->events.map_work(member->events.context, member->task_attempts) != -EAGAIN;
	if (task->type == PS_MAKE_TABLE) {
		make_table(member, task);
	} else if (task->type == PS_LOAD) {
		report(member, task, PS_LOAD_DONE, load_checkpoint(member, task));
	} else if (task->type == PS_SWITCH) {
		member->events.serving_switch(member->events.context, task->status);
		report(member, task, PS_LOAD_DONE, 0);
	} else if (task->type == PS_REJOINED) {
		report(member, task, PS_OLD_TASKS_DONE, 0);
	} else if (!is_from_lost_scheduler(member, task)) {
		save(member, task);
	}
	return true;
}

bool ps_tasks_peek(struct ps_member *member, struct ps_message *task)
{
	pthread_mutex_lock(&member->lock);
	bool is_over = member->closing || member->failure;

	if (!ps_bytes_size(&member->taken_tasks)) {
		ps_bytes_free(&member->taken_tasks);
		member->taken_tasks = member->tasks;
		member->tasks = (struct ps_bytes){0};
	}
	pthread_mutex_unlock(&member->lock);
	return !is_over && ps_message_peek(&member->taken_tasks, PS_MAX_MAIL, task) > 0;
}

enum ps_task_result ps_member_run_task(struct ps_member *member)
{
	struct ps_message task;

	if (!ps_tasks_peek(member, &task))
		return PS_NO_TASK;
	if (!run(member, &task)) {
		member->task_attempts++;
		return PS_TASK_UNFINISHED;
	}
	member->task_attempts = 0;
	ps_bytes_consume(&member->taken_tasks, PS_HEADER_BYTES + task.bytes);
	return PS_TASK_DONE;
}
