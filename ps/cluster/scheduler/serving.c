/*
 * A job that serves checkpoints. The scheduler looks at the folder, has every host load the newest checkpoint beside
 * the one that it serves, and has them all switch only when all have succeeded.
 */
#include "cluster/scheduler/internal.h"

#include "protocol/layout.h"
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The folder is polled, because inotify misses what other hosts write to a shared file system. */
#define LOOK_INTERVAL_NS UINT64_C(200000000)

/* The name is the first member of a table, so a bare name also serves as a search key. */
static int compare_names(const void *a, const void *b)
{
	return strcmp(a, b);
}

static const struct ps_served_table *find(const struct ps_served_checkpoint *checkpoint, const char *name)
{
	return checkpoint->table_count ? bsearch(name, checkpoint->tables, checkpoint->table_count,
	                                         sizeof(*checkpoint->tables), compare_names)
	                               : NULL;
}

static void forget(struct ps_served_checkpoint *checkpoint)
{
	free(checkpoint->tables);
	*checkpoint = (struct ps_served_checkpoint){0};
}

/* Whether a reader that has opened one can go on pulling the other. */
static bool have_one_shape(const struct til_ps_table_options *one, const struct til_ps_table_options *other)
{
	return one->length == other->length && one->row_length == other->row_length && one->type == other->type &&
	       (!one->length || ps_chunk_length(one) == ps_chunk_length(other));
}

static int number_tables(struct ps_serving *serving, const struct ps_checkpoint_summary *summary)
{
	struct ps_served_checkpoint *next = &serving->next;

	*next = (struct ps_served_checkpoint){summary->number, summary->step,
	                                      calloc(summary->table_count + 1, sizeof(*next->tables)),
	                                      summary->table_count, serving->served.next_id};
	if (!next->tables)
		return til_fail(-ENOMEM, "the scheduler ran out of memory");
	for (uint32_t i = 0; i < next->table_count; i++) {
		const struct ps_table_spec *spec = &summary->tables[i];
		const struct ps_served_table *old = find(&serving->served, spec->name);
		bool continues = old && have_one_shape(&old->spec.options, &spec->options);

		next->tables[i] = (struct ps_served_table){*spec, continues ? old->id : next->next_id++};
	}
	if (next->next_id > PS_MAX_TABLES)
		return til_fail(-ENOSPC, "the servers have served over %u different tables; restart them",
		                PS_MAX_TABLES);
	return 0;
}

static void tell_hosts(struct ps_scheduler *scheduler, enum ps_serving_phase phase, const struct ps_message *message)
{
	struct ps_control_peer *host;

	scheduler->serving.phase = phase;
	PS_FOREACH_NODE (host, scheduler) {
		if (!ps_peer_is_host(host))
			continue;
		ps_message_put(&host->out, message);
		host->is_loading = true;
		scheduler->serving.awaited_count++;
	}
}

static int begin_load(struct ps_scheduler *scheduler)
{
	struct ps_serving *serving = &scheduler->serving;
	struct ps_bytes body = {0};
	int status = number_tables(serving, &scheduler->disk.summary);

	for (uint32_t i = 0; !status && i < serving->next.table_count; i++)
		ps_code_served_table(&(struct ps_codec){.out = &body}, &serving->next.tables[i]);
	if (body.broken)
		status = til_fail(-ENOMEM, "the scheduler ran out of memory");
	*serving->why = '\0';
	if (!status)
		tell_hosts(scheduler, PS_SERVING_LOADING,
		           &(struct ps_message){.type = PS_LOAD,
		                                .id = ++serving->version,
		                                .rank = serving->next.table_count,
		                                .number = serving->next.number,
		                                .body = body.data,
		                                .bytes = body.end});
	ps_bytes_free(&body);
	return status;
}

/* Trouble at the first look is most likely a wrong setting. Later it may pass, and the tables are in memory. */
static void note_unreadable(struct ps_scheduler *scheduler)
{
	if (!scheduler->serving.has_looked)
		ps_scheduler_fail(scheduler, scheduler->disk.status, "cannot serve `checkpoint-dir`: %s",
		                  scheduler->disk.why);
	else if (!scheduler->serving.is_unreadable)
		til_log(TIL_LOG_WARNING, "cannot look for new checkpoints: %s", scheduler->disk.why);
}

void ps_serving_disk_done(struct ps_scheduler *scheduler)
{
	struct ps_serving *serving = &scheduler->serving;
	int found = scheduler->phase == PS_JOB_RUNNING ? scheduler->disk.status : 0;
	uint64_t *skipped = &scheduler->checkpointer.stats.failed;

	til_counter_add(skipped, serving->follower.skipped_total - til_counter_read(skipped));
	serving->phase = PS_SERVING_IDLE;
	serving->look_at_ns = scheduler->now_ns + LOOK_INTERVAL_NS;
	if (found < 0) {
		note_unreadable(scheduler);
	} else if (found && begin_load(scheduler)) {
		ps_follower_skip(&serving->follower, til_last_error());
		forget(&serving->next);
	} else if (!found && !serving->served.number && !serving->found_none) {
		til_log(TIL_LOG_INFO, "waiting for a checkpoint in %s", scheduler->config.served_dir);
	}
	serving->has_looked = true;
	serving->known_ns = serving->look_began_ns;
	serving->found_none = found <= 0;
	serving->is_unreadable = found < 0;
	ps_checkpoint_summary_free(&scheduler->disk.summary);
}

static void conclude(struct ps_scheduler *scheduler)
{
	struct ps_serving *serving = &scheduler->serving;

	if (*serving->why) {
		ps_follower_skip(&serving->follower, serving->why);
		forget(&serving->next);
		/* A checkpoint that this look finds gone was pruned, not damaged. An older one may do. */
		serving->look_at_ns = scheduler->now_ns;
	} else {
		ps_follower_accept(&serving->follower);
		forget(&serving->served);
		serving->served = serving->next;
		serving->next = (struct ps_served_checkpoint){0};
		til_log(TIL_LOG_INFO, "serving checkpoint %" PRIu64 ", of step %" PRIu64 ", from %s",
		        serving->served.number, serving->served.step, scheduler->config.served_dir);
	}
	serving->phase = PS_SERVING_IDLE;
}

bool ps_serving_load_done(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                          const struct ps_message *message)
{
	struct ps_serving *serving = &scheduler->serving;
	char cause[TIL_ERROR_MAX];

	if (!peer->is_loading)
		return false;
	peer->is_loading = false;
	if (message->status < 0 && !*serving->why && serving->phase == PS_SERVING_LOADING)
		snprintf(serving->why, sizeof(serving->why), "%s cannot load it: %s", peer->name,
		         ps_message_text(message, cause, sizeof(cause)));
	if (--serving->awaited_count)
		return true;
	if (serving->phase == PS_SERVING_LOADING)
		tell_hosts(scheduler, PS_SERVING_SWITCHING,
		           &(struct ps_message){.type = PS_SWITCH, .status = !*serving->why});
	else
		conclude(scheduler);
	return true;
}

uint64_t ps_serving_tick(struct ps_scheduler *scheduler)
{
	struct ps_serving *serving = &scheduler->serving;

	if (serving->phase != PS_SERVING_IDLE)
		return TIL_NEVER;
	if (scheduler->now_ns < serving->look_at_ns)
		return serving->look_at_ns;
	serving->phase = PS_SERVING_LOOKING;
	serving->look_began_ns = scheduler->now_ns;
	scheduler->disk.task = PS_DISK_FOLLOW;
	scheduler->disk.follower = &serving->follower;
	scheduler->disk.served_dir = scheduler->config.served_dir;
	scheduler->disk_wanted = true;
	return TIL_NEVER;
}

/* A table is missing only if a look that began after the reader asked has not found it either. */
static bool awaits_look(const struct ps_scheduler *scheduler, struct ps_control_peer *reader)
{
	if (!reader->missed_table_ns)
		reader->missed_table_ns = scheduler->now_ns;
	return scheduler->serving.phase != PS_SERVING_LOADING && scheduler->serving.known_ns < reader->missed_table_ns;
}

int ps_serving_find(const struct ps_scheduler *scheduler, struct ps_control_peer *reader, const char *name,
                    struct ps_served_table *found)
{
	const struct ps_serving *serving = &scheduler->serving;
	const struct ps_served_table *table = find(&serving->served, name);
	struct ps_rank_list others = {""};

	if (serving->phase == PS_SERVING_SWITCHING || (!table && find(&serving->next, name)) ||
	    (!serving->served.number && !serving->found_none))
		return til_fail(-EAGAIN, "the servers are still loading a checkpoint");
	if (!table && awaits_look(scheduler, reader))
		return til_fail(-EAGAIN, "the scheduler is still reading %.300s", scheduler->config.served_dir);
	reader->missed_table_ns = 0;
	if (table) {
		*found = *table;
		/* On a sync table a reader checks that all shards answer from one round, which here is one checkpoint.
		 */
		found->spec.options.consistency = TIL_PS_SYNC;
		found->spec.options.staleness = 0;
		return 0;
	}
	if (!serving->served.number)
		return til_fail(-ENOENT, "there is no table \"%s\" yet, as %.300s holds no usable checkpoint", name,
		                scheduler->config.served_dir);
	for (uint32_t i = 0; i < serving->served.table_count; i++)
		ps_rank_list_add_name(&others, serving->served.tables[i].spec.name);
	return til_fail(-ENOENT, "checkpoint %" PRIu64 " has no table \"%s\"; it has %s", serving->served.number, name,
	                *others.text ? others.text : "none");
}

void ps_serving_free(struct ps_scheduler *scheduler)
{
	if (scheduler->disk.task == PS_DISK_FOLLOW)
		ps_checkpoint_summary_free(&scheduler->disk.summary);
	ps_follower_free(&scheduler->serving.follower);
	forget(&scheduler->serving.served);
	forget(&scheduler->serving.next);
}
