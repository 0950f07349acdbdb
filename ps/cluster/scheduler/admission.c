/* Decides whether a process that says HELLO may join the job, and notices when all the initial members have. */
#include "cluster/scheduler/internal.h"

#include "protocol/placement.h"
#include <errno.h>
#include <string.h>

/* Deadlines that fall closer together than this are served by one walk of the nodes. */
#define CHECK_INTERVAL_NS UINT64_C(100000000)

static bool is_well_formed(const struct ps_control_hello *hello)
{
	return hello->roles && (!(hello->roles & ~PS_ALL_ROLES) || hello->roles == TIL_PS_READER) && hello->lcores &&
	       hello->lcores <= PS_VIRTUAL_SHARDS &&
	       (hello->workers == PS_ANY_RANK || (hello->workers && hello->workers <= PS_MAX_WORKERS)) &&
	       (hello->servers == PS_ANY_RANK || hello->servers <= PS_MAX_SERVERS) &&
	       (!*hello->checkpoints.dir || *hello->checkpoints.dir == '/');
}

/* Compares in constant time, so that timing reveals nothing. Both tokens are padded with zeros. */
static bool same_token(const struct ps_scheduler_config *config, const struct ps_control_hello *hello)
{
	unsigned difference = 0;

	for (size_t at = 0; at < sizeof(hello->token); at++)
		difference |= (unsigned char)(config->token[at] ^ hello->token[at]);
	return !difference;
}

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

static int check_shape(const struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	const struct ps_scheduler_config *config = &scheduler->config;
	bool newcomer = scheduler->phase != PS_JOB_GATHERING;

	if (!newcomer && hello->workers != PS_ANY_RANK && config->workers != PS_ANY_RANK &&
	    hello->workers != config->workers)
		return til_fail(-EINVAL,
		                "it expects %u workers and the job has %u; give every process the same `workers`",
		                hello->workers, config->workers);
	if (hello->servers != PS_ANY_RANK && hello->servers != config->servers)
		return til_fail(-EINVAL,
		                "it expects %u servers and the job has %u; give every process the same `servers`",
		                hello->servers, config->servers);
	if (ps_serves_checkpoints(scheduler))
		return 0;
	/* A worker may name the folder only if the job has a token: otherwise anyone could make the servers write. */
	if (*hello->checkpoints.dir && !*config->checkpoints.dir && (newcomer || !*config->token))
		return til_fail(-EINVAL, "it has a `checkpoint-dir` and the scheduler has none; set it on %s too",
		                scheduler->local_name);
	return 0;
}

static int admit_initial_member(struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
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

static bool is_free(const struct ps_worker_slot *slot)
{
	return slot->state != PS_SLOT_TAKEN && !slot->peer && !slot->unconfirmed_hosts;
}

/* Chooses the rank of a worker that joins a running job: the one asked for, else a dead worker's, else the lowest. */
static int admit_newcomer(const struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	const struct ps_worker_slot *slots = scheduler->workers;
	uint32_t capacity = scheduler->worker_capacity;

	if (hello->rank != PS_ANY_RANK && hello->rank >= capacity)
		return til_fail(-EINVAL, "rank %u is not below the job's %u; raise `max-workers`", hello->rank,
		                capacity);
	/* The newcomer is told to retry, because the worker in that rank may be dead and not yet noticed. */
	if (hello->rank != PS_ANY_RANK)
		return is_free(&slots[hello->rank])
		               ? (int)hello->rank
		               : til_fail(-EAGAIN, "its rank is held by %s", slots[hello->rank].name);
	for (uint32_t rank = 0; rank < capacity; rank++)
		if (slots[rank].state == PS_SLOT_DIED)
			return is_free(&slots[rank]) ? (int)rank : til_fail(-EAGAIN, "rank %u is being vacated", rank);
	for (uint32_t rank = 0; rank < capacity; rank++)
		if (is_free(&slots[rank]))
			return (int)rank;
	return til_fail(-EBUSY, "all %u ranks of the job are taken; raise `max-workers`", capacity);
}

/*
 * A server has come to a job that a worker started without knowing of any. Within `join-timeout` that shows a
 * mistake in the settings, and the job fails. Later only the server is refused, so that it cannot end a long run.
 */
static int refuse_unforeseen_server(struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	static const char cause[] = "started a job with no servers, as it was not told `servers` (TILLITE_SERVERS); "
	                            "give every process the same `servers`";

	if (scheduler->local && scheduler->now_ns < scheduler->local->join_deadline_ns)
		ps_scheduler_fail(scheduler, -EINVAL, "a server (pid %u on %s) has come, but %s %s", hello->pid,
		                  hello->hostname, scheduler->local_name, cause);
	return til_fail(-EINVAL, "%s %s", scheduler->local_name, cause);
}

static int check_purpose(const struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	if (ps_serves_checkpoints(scheduler) && (!hello->serves_checkpoints || hello->roles & TIL_PS_WORKER))
		return til_fail(-EINVAL, "the job there serves checkpoints, so it takes only readers and servers with "
		                         "--serve; give a training job another `scheduler` address");
	if (!ps_serves_checkpoints(scheduler) && hello->serves_checkpoints)
		return til_fail(-EINVAL, "the job there is a training job; give servers with --serve another "
		                         "`scheduler` address");
	return 0;
}

/* Returns a negative errno to refuse, the rank of a reader or of a worker that joins a running job, or else 0. */
static int admit(struct ps_scheduler *scheduler, const struct ps_control_peer *peer,
                 const struct ps_control_hello *hello)
{
	bool open_to_it = scheduler->config.elastic && hello->roles == TIL_PS_WORKER;

	if (!same_token(&scheduler->config, hello))
		return til_fail(-EACCES, "its job token is wrong; give every process the same `token` (TILLITE_TOKEN)");
	if (hello->roles == TIL_PS_READER)
		return ps_readers_admit(scheduler, hello);
	if (check_purpose(scheduler, hello))
		return -EINVAL;
	if (hello->roles & TIL_PS_SERVER && scheduler->config.servers_assumed && scheduler->phase < PS_JOB_ENDED)
		return refuse_unforeseen_server(scheduler, hello);
	if (hello->roles & TIL_PS_SCHEDULER && peer != scheduler->local)
		return til_fail(-EEXIST, "the job already has a scheduler");
	/* The process is told to retry, because it may belong to the next job at this address. */
	if (scheduler->phase >= PS_JOB_ENDED || (scheduler->workers_left && !open_to_it))
		return til_fail(-EAGAIN, "an earlier job there has not finished");
	if (scheduler->phase != PS_JOB_GATHERING && !open_to_it)
		return til_fail(-EBUSY, "the job has started with all its nodes; use another `scheduler` address for "
		                        "another job, or set `elastic` to let workers join");
	int status = check_shape(scheduler, hello);

	if (status)
		return status;
	if (scheduler->phase == PS_JOB_GATHERING)
		return admit_initial_member(scheduler, hello);
	if (scheduler->phase != PS_JOB_RUNNING)
		return til_fail(-EAGAIN, "the job is still starting");
	return admit_newcomer(scheduler, hello);
}

void ps_control_peer_set_source(struct ps_control_peer *peer, const char *address)
{
	snprintf(peer->source, sizeof(peer->source), "%s", address);
}

/* This refuses nobody, since the data may go by another way, as when only the scheduler is behind a load balancer. */
static void note_translation(char words[PS_TRANSLATION_SIZE], const char *sent, const char *arrived)
{
	/* A link-local address ends in the name of an interface, which differs between hosts. */
	if (*sent && *arrived && !strchr(sent, '%') && strcmp(sent, arrived) != 0)
		snprintf(words, PS_TRANSLATION_SIZE,
		         "address translation (NAT): %s becomes %s on the way to the scheduler, and RoCEv2 needs a "
		         "route "
		         "without NAT; ",
		         sent, arrived);
}

void ps_admission_note_translation(const struct ps_control_peer *peer, char words[PS_TRANSLATION_SIZE])
{
	note_translation(words, peer->hello.from_address, peer->source);
	note_translation(words, peer->hello.to_address, peer->address);
}

static void record(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_control_hello *hello)
{
	peer->hello = *hello;
	peer->admitted = true;
	peer->missed_heartbeats = 0;
	peer->roles = hello->roles;
	peer->logical_workers = 1;
	scheduler->workers_admitted += !!(hello->roles & TIL_PS_WORKER);
	peer->join_deadline_ns = ps_after(scheduler->now_ns, hello->join_timeout_ns);
	/* Only workers are warned of a slow start: a server is often started long before its job. */
	peer->join_warning_ns = hello->roles & TIL_PS_WORKER
	                                ? ps_after(scheduler->now_ns, scheduler->config.slow_warning_ns)
	                                : TIL_NEVER;
	if (ps_peer_is_reader(peer))
		return;
	ps_peer_set_name(scheduler, peer);
	ps_admission_note_translation(peer, scheduler->translation);
	if (*peer->address && !*scheduler->address)
		memcpy(scheduler->address, peer->address, sizeof(peer->address));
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

static void gather(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	struct ps_gathering *gathering = &scheduler->gathering;

	tally(gathering, peer, peer);
	if (peer->roles & TIL_PS_WORKER)
		set_lost(gathering, peer->hello.rank, false);
	gathering->next_check_ns =
	        til_min(gathering->next_check_ns, til_min(peer->join_deadline_ns, peer->join_warning_ns));
	start_if_complete(scheduler);
}

void ps_admission_gone(struct ps_scheduler *scheduler, const struct ps_control_peer *peer, bool lost)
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

static bool refuse(struct ps_control_peer *peer, int status)
{
	ps_message_put_text(&peer->out, (struct ps_message){.type = PS_REFUSED, .status = status}, til_last_error());
	peer->closing = true;
	return true;
}

bool ps_admission_hello(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_codec codec = ps_codec_reading(message);
	struct ps_control_hello hello = {0};

	if (message->id != PS_CONTROL_MAGIC)
		return false;
	if (message->number != PS_CONTROL_VERSION)
		return refuse(peer,
		              til_fail(-EPROTONOSUPPORT,
		                       "it speaks control protocol version %llu and the scheduler, of tillite %s, "
		                       "version %u; install the same release on every node",
		                       (unsigned long long)message->number, til_version(), PS_CONTROL_VERSION));
	if (!ps_code_hello(&codec, &hello) || !is_well_formed(&hello))
		return false;
	if (peer != scheduler->local && !*scheduler->local_name)
		return refuse(peer, til_fail(-EAGAIN, "the scheduler is still starting"));
	int rank = admit(scheduler, peer, &hello);

	if (rank < 0) {
		if (rank != -EAGAIN && peer != scheduler->local)
			til_log(TIL_LOG_WARNING, "refused pid %u on %s: %s", hello.pid, hello.hostname,
			        til_last_error());
		return refuse(peer, rank);
	}
	record(scheduler, peer, &hello);
	ps_message_put_text(
	        &peer->out,
	        (struct ps_message){.type = PS_ACCEPTED,
	                            .number = scheduler->config.heartbeat_timeout_ns / PS_HEARTBEATS_PER_TIMEOUT},
	        scheduler->local_name);
	if (ps_peer_is_reader(peer))
		ps_readers_welcome(scheduler, peer, (uint32_t)rank);
	else if (scheduler->phase == PS_JOB_GATHERING)
		gather(scheduler, peer);
	else
		ps_startup_welcome_newcomer(scheduler, peer, (uint32_t)rank);
	return true;
}

bool ps_admission_logical_workers(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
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

uint64_t ps_admission_tick(struct ps_scheduler *scheduler)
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
