/* Counts the job's initial members as they come, and starts the job when all have, or says who is missing. */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <string.h>

/* Deadlines that fall closer together than this are served by one walk of the nodes. */
#define CHECK_INTERVAL_NS UINT64_C(100000000)

static uint32_t count_joined(const struct ps_scheduler *scheduler, unsigned role)
{
	return role == TIL_PS_WORKER ? scheduler->gathering.workers : scheduler->gathering.servers;
}

static const struct ps_control_peer *who_asked_for(const struct ps_scheduler *scheduler, unsigned role, uint32_t rank)
{
	if (rank == PS_ANY_RANK)
		return NULL;
	return role == TIL_PS_WORKER ? scheduler->gathering.worker_asking[rank]
	                             : scheduler->gathering.server_asking[rank];
}

/* Counts a node that has joined or, if @holder is NULL, one that has gone again. */
static void tally(struct ps_gathering *gathering, const struct ps_control_peer *peer, struct ps_control_peer *holder)
{
	uint32_t rank = peer->hello.rank;

	if (peer->roles & TIL_PS_WORKER)
		gathering->workers += holder ? peer->logical_workers : -peer->logical_workers;
	if (peer->roles & TIL_PS_SERVER)
		gathering->servers += holder ? 1 : -1;
	if (peer->roles & TIL_PS_WORKER && rank != PS_ANY_RANK)
		gathering->worker_asking[rank] = holder;
	if (peer->roles & TIL_PS_SERVER && rank != PS_ANY_RANK)
		gathering->server_asking[rank] = holder;
}

static void set_lost(struct ps_gathering *gathering, uint32_t rank, bool lost)
{
	bool was_lost = rank != PS_ANY_RANK && gathering->is_lost[rank];

	gathering->workers_lost += lost - was_lost;
	if (rank != PS_ANY_RANK)
		gathering->is_lost[rank] = lost;
}

static int check_room(const struct ps_scheduler *scheduler, const struct ps_control_hello *hello, unsigned role,
                      uint32_t count)
{
	const char *noun = role == TIL_PS_WORKER ? "worker" : "server";

	if (!(hello->roles & role))
		return 0;
	if (!count)
		return til_fail(-EINVAL, "the job has no servers; give every process the same `servers` setting");
	if (hello->rank != PS_ANY_RANK && hello->rank >= count)
		return til_fail(-EINVAL, "rank %u is out of range: the job has %u %s%s", hello->rank, count, noun,
		                count == 1 ? "" : "s");
	if (who_asked_for(scheduler, role, hello->rank))
		return til_fail(-EEXIST, "its rank is taken by %s; give each process its own `rank`",
		                who_asked_for(scheduler, role, hello->rank)->name);
	if (count_joined(scheduler, role) >= count)
		return til_fail(-EBUSY, "the job already has its %u %s%s; raise `%ss` on every process", count, noun,
		                count == 1 ? "" : "s", noun);
	return 0;
}

int ps_gathering_admit(struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	struct ps_scheduler_config *config = &scheduler->config;
	uint32_t workers = config->workers != PS_ANY_RANK ? config->workers : hello->workers;

	if (workers == PS_ANY_RANK && hello->roles & TIL_PS_WORKER)
		workers = 1;
	int status = check_room(scheduler, hello, TIL_PS_WORKER, workers);

	if (!status)
		status = check_room(scheduler, hello, TIL_PS_SERVER, config->servers);
	if (status)
		return status;
	config->workers = workers;
	if (!*config->checkpoints.dir && *hello->checkpoints.dir && !ps_serves_checkpoints(scheduler))
		config->checkpoints = hello->checkpoints;
	return 0;
}

/* Whether an elastic job could start now, without the workers that have not come. */
static bool can_start_short(const struct ps_scheduler *scheduler)
{
	return scheduler->config.elastic && scheduler->config.servers &&
	       scheduler->gathering.servers == scheduler->config.servers && scheduler->gathering.workers;
}

static void start_if_complete(struct ps_scheduler *scheduler)
{
	const struct ps_gathering *gathering = &scheduler->gathering;
	uint32_t lost = can_start_short(scheduler) ? gathering->workers_lost : 0;

	if (gathering->workers + lost >= scheduler->config.workers && gathering->servers == scheduler->config.servers)
		ps_startup_begin(scheduler);
}

void ps_gathering_add(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	struct ps_gathering *gathering = &scheduler->gathering;

	tally(gathering, peer, peer);
	if (peer->roles & TIL_PS_WORKER)
		set_lost(gathering, peer->hello.rank, false);
	gathering->next_check_ns =
	        til_min(gathering->next_check_ns, til_min(peer->join_deadline_ns, peer->join_warning_ns));
	start_if_complete(scheduler);
}

void ps_gathering_gone(struct ps_scheduler *scheduler, const struct ps_control_peer *peer, bool lost)
{
	tally(&scheduler->gathering, peer, NULL);
	if (lost)
		set_lost(&scheduler->gathering, peer->hello.rank, true);
}

void ps_scheduler_give_up_on(struct ps_scheduler *scheduler, uint32_t rank, uint64_t now_ns)
{
	scheduler->now_ns = now_ns;
	if (scheduler->phase != PS_JOB_GATHERING && rank < scheduler->worker_count)
		scheduler->workers[rank].given_up = true;
	if (scheduler->phase != PS_JOB_GATHERING || rank >= PS_MAX_WORKERS ||
	    who_asked_for(scheduler, TIL_PS_WORKER, rank))
		return;
	set_lost(&scheduler->gathering, rank, true);
	start_if_complete(scheduler);
}

bool ps_gathering_logical_workers(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                                  const struct ps_message *message)
{
	if (!message->number || message->number > PS_MAX_WORKERS || !(peer->roles & TIL_PS_WORKER))
		return false;
	if (scheduler->phase != PS_JOB_GATHERING)
		return true;
	scheduler->gathering.workers += (uint32_t)message->number - peer->logical_workers;
	peer->logical_workers = (uint32_t)message->number;
	if (scheduler->gathering.workers > scheduler->config.workers)
		ps_scheduler_fail(scheduler, -EINVAL, "%u workers have started and the job has %u; raise `workers`",
		                  scheduler->gathering.workers, scheduler->config.workers);
	else
		start_if_complete(scheduler);
	return true;
}

/* Names the missing nodes by rank if every node so far asked for its rank. Otherwise it can only count them. */
static void list_missing(const struct ps_scheduler *scheduler, unsigned role, uint32_t count, struct ps_rank_list *list)
{
	const char *noun = role == TIL_PS_WORKER ? "worker" : "server";
	uint32_t come = count_joined(scheduler, role), ranked = 0;
	size_t used = strlen(list->text);
	bool missing[PS_MAX_WORKERS];
	const struct ps_control_peer *peer;

	memset(missing, true, sizeof(missing));
	PS_FOREACH_NODE (peer, scheduler) {
		if (peer->roles & role && peer->hello.rank != PS_ANY_RANK) {
			missing[peer->hello.rank] = false;
			ranked++;
		}
	}
	if (count == PS_ANY_RANK)
		snprintf(list->text, sizeof(list->text), "the workers");
	else if (ranked == come)
		ps_rank_list_add(list, noun, missing, count);
	else if (come < count)
		snprintf(list->text + used, sizeof(list->text) - used, "%s%u of the %u %ss", used ? " and " : "",
		         count - come, count, noun);
}

static struct ps_rank_list list_all_missing(const struct ps_scheduler *scheduler)
{
	struct ps_rank_list missing = {""};

	list_missing(scheduler, TIL_PS_WORKER, scheduler->config.workers, &missing);
	list_missing(scheduler, TIL_PS_SERVER, scheduler->config.servers, &missing);
	return missing;
}

static void warn(struct ps_control_peer *peer, const char *missing)
{
	char text[TIL_ERROR_MAX];

	snprintf(text, sizeof(text), "still waiting for %s to join", missing);
	ps_message_put_text(&peer->out, (struct ps_message){.type = PS_NOTICE}, text);
	peer->join_warning_ns = TIL_NEVER;
}

/* A worker of an elastic job gives up alone. When a server's time is up, that job starts with the workers it has. */
static void time_out(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *missing)
{
	char cause[TIL_ERROR_MAX];

	snprintf(cause, sizeof(cause), "%s did not join within %.3g s", missing,
	         ps_seconds(peer->hello.join_timeout_ns));
	if (!ps_peer_is_expendable(scheduler, peer) && can_start_short(scheduler)) {
		til_log(TIL_LOG_WARNING, "%s; the job is elastic and starts with the others", cause);
		ps_startup_begin(scheduler);
		return;
	}
	til_fail(-ETIMEDOUT, "%s; start every node with the same `scheduler`, or raise `join-timeout`", cause);
	if (ps_peer_is_expendable(scheduler, peer)) {
		ps_message_put_text(&peer->out, (struct ps_message){.type = PS_FAILED, .status = -ETIMEDOUT},
		                    til_last_error());
		ps_scheduler_disconnect(scheduler, peer, "reached its `join-timeout`");
	} else {
		ps_scheduler_fail(scheduler, -ETIMEDOUT, "%s", til_last_error());
	}
}

uint64_t ps_gathering_tick(struct ps_scheduler *scheduler)
{
	uint64_t next_ns = TIL_NEVER;
	struct ps_control_peer *peer;

	if (scheduler->now_ns < scheduler->gathering.next_check_ns)
		return scheduler->gathering.next_check_ns;
	struct ps_rank_list missing = list_all_missing(scheduler);

	PS_FOREACH_NODE (peer, scheduler) {
		if (scheduler->now_ns >= peer->join_deadline_ns)
			time_out(scheduler, peer, missing.text);
		else if (scheduler->now_ns >= peer->join_warning_ns)
			warn(peer, missing.text);
		if (scheduler->phase != PS_JOB_GATHERING)
			return TIL_NEVER;
		next_ns = til_min(next_ns, til_min(peer->join_deadline_ns, peer->join_warning_ns));
	}
	return scheduler->gathering.next_check_ns = til_max(next_ns, scheduler->now_ns + CHECK_INTERVAL_NS);
}
