/* Decides whether a process that says HELLO may join the job. */
#include "cluster/scheduler/internal.h"

#include "protocol/placement.h"
#include <errno.h>
#include <string.h>

static bool is_well_formed(const struct ps_control_hello *hello)
{
	return hello->roles && (!(hello->roles & ~PS_ALL_ROLES) || hello->roles == TIL_PS_READER) && hello->lcores &&
	       hello->lcores <= PS_VIRTUAL_SHARDS &&
	       (hello->workers == PS_ANY_RANK || (hello->workers && hello->workers <= PS_MAX_WORKERS)) &&
	       (hello->servers == PS_ANY_RANK || hello->servers <= PS_MAX_SERVERS) &&
	       (!*hello->checkpoints.dir || *hello->checkpoints.dir == '/');
}

/* Compares in constant time, so that timing reveals nothing. Both tokens are padded with zeros. */
static int check_token(const struct ps_scheduler_config *config, const struct ps_control_hello *hello)
{
	unsigned difference = 0;

	for (size_t at = 0; at < sizeof(hello->token); at++)
		difference |= (unsigned char)(config->token[at] ^ hello->token[at]);
	return difference ? til_fail(-EACCES,
	                             "its job token is wrong; give every process the same `token` (TILLITE_TOKEN)")
	                  : 0;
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
	if (hello->replicas && hello->replicas != config->replicas)
		return til_fail(-EINVAL,
		                "it has `replicas` = %u and the job has %u; give every process the same `replicas`",
		                hello->replicas, config->replicas);
	if (ps_has_replicas(scheduler) && hello->roles & (hello->roles - 1))
		return til_fail(-EINVAL, PS_ONE_ROLE_WITH_REPLICAS);
	if (!(newcomer && ps_has_replicas(scheduler)) && hello->servers != PS_ANY_RANK &&
	    hello->servers != config->servers)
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

/* Returns a negative errno to refuse, the rank of a reader or of a node that joins a running job, or else 0. */
static int admit(struct ps_scheduler *scheduler, const struct ps_control_peer *peer,
                 const struct ps_control_hello *hello)
{
	bool open_to_it = (scheduler->config.elastic && hello->roles == TIL_PS_WORKER) ||
	                  ps_is_replicated_server(scheduler, hello);

	if (check_token(&scheduler->config, hello))
		return -EACCES;
	if (scheduler->phase == PS_JOB_RECOVERING)
		return ps_recovery_turn_away(scheduler, hello);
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
		return til_fail(-EBUSY,
		                "the job has started with all its nodes; use another `scheduler` address for "
		                "another job, or set %s",
		                hello->roles & TIL_PS_SERVER ? "`replicas` = 2 to let servers join"
		                                             : "`elastic` to let workers join");
	int status = check_shape(scheduler, hello);

	if (status)
		return status;
	if (scheduler->phase == PS_JOB_GATHERING)
		return ps_gathering_admit(scheduler, hello);
	if (scheduler->phase != PS_JOB_RUNNING)
		return til_fail(-EAGAIN, "the job is still starting");
	return hello->roles == TIL_PS_SERVER ? ps_servers_admit(scheduler, hello) : admit_newcomer(scheduler, hello);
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

void ps_admission_record(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                         const struct ps_control_hello *hello)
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

bool ps_admission_refuse(struct ps_control_peer *peer, int status)
{
	ps_message_put_text(&peer->out, (struct ps_message){.type = PS_REFUSED, .status = status}, til_last_error());
	peer->closing = true;
	return true;
}

static void say_accepted(const struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	ps_message_put_text(
	        &peer->out,
	        (struct ps_message){.type = PS_ACCEPTED,
	                            .status = (int32_t)scheduler->config.replicas,
	                            .number = scheduler->config.heartbeat_timeout_ns / PS_HEARTBEATS_PER_TIMEOUT},
	        scheduler->local_name);
}

static void welcome_worker(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank)
{
	assert(!scheduler->workers[rank].peer && scheduler->workers[rank].state != PS_SLOT_TAKEN);
	scheduler->workers[rank].peer = peer;
	peer->worker_rank = (int)rank;
	ps_welcome_newcomer(scheduler, peer, scheduler->workers[rank].state == PS_SLOT_DIED);
}

/* Returns false if it is malformed, or if it comes from another release, which is refused by name. */
static bool read_greeting(struct ps_control_peer *peer, const struct ps_message *message,
                          struct ps_control_hello *hello)
{
	struct ps_codec codec = ps_codec_reading(message);

	if (message->id != PS_CONTROL_MAGIC)
		return false;
	if (message->number == PS_CONTROL_VERSION)
		return ps_code_hello(&codec, hello) && is_well_formed(hello);
	ps_admission_refuse(peer, til_fail(-EPROTONOSUPPORT,
	                                   "it speaks control protocol version %llu and the scheduler, of tillite %s, "
	                                   "version %u; install the same release on every node",
	                                   (unsigned long long)message->number, til_version(), PS_CONTROL_VERSION));
	return false;
}

bool ps_admission_hello(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_control_hello hello = {0};

	if (!read_greeting(peer, message, &hello))
		return peer->closing;
	if (peer != scheduler->local && !*scheduler->local_name)
		return ps_admission_refuse(peer, til_fail(-EAGAIN, "the scheduler is still starting"));
	int rank = admit(scheduler, peer, &hello);

	if (rank < 0) {
		if (rank != -EAGAIN && peer != scheduler->local)
			til_log(TIL_LOG_WARNING, "refused pid %u on %s: %s", hello.pid, hello.hostname,
			        til_last_error());
		return ps_admission_refuse(peer, rank);
	}
	ps_admission_record(scheduler, peer, &hello);
	say_accepted(scheduler, peer);
	if (ps_peer_is_reader(peer))
		ps_readers_welcome(scheduler, peer, (uint32_t)rank);
	else if (scheduler->phase == PS_JOB_GATHERING)
		ps_gathering_add(scheduler, peer);
	else if (peer->roles == TIL_PS_SERVER)
		ps_servers_welcome(scheduler, peer, (uint32_t)rank);
	else
		welcome_worker(scheduler, peer, (uint32_t)rank);
	return true;
}

bool ps_admission_rejoin(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (!read_greeting(peer, message, &peer->hello))
		return peer->closing;
	if (peer == scheduler->local || peer->hello.roles & TIL_PS_SCHEDULER ||
	    peer->hello.roles & (peer->hello.roles - 1))
		return false;
	if (!*scheduler->local_name)
		return ps_admission_refuse(peer, til_fail(-EAGAIN, "the scheduler is still starting"));
	int status = check_token(&scheduler->config, &peer->hello);

	if (status || (status = ps_recovery_admit(scheduler, peer, message)))
		return ps_admission_refuse(peer, status);
	say_accepted(scheduler, peer);
	return true;
}

bool ps_admission_drain(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_message reply = {.type = PS_REPLY, .role = message->role};
	struct ps_control_hello hello = {0};

	if (!read_greeting(peer, message, &hello))
		return peer->closing;
	if (check_token(&scheduler->config, &hello))
		reply.status = til_fail(-EACCES,
		                        "the job's token is another; set `token` (TILLITE_TOKEN) as its processes do");
	else
		reply.status = ps_draining_ask(scheduler, message->rank, &reply.role);
	ps_message_put_text(&peer->out, reply, reply.status ? til_last_error() : "");
	peer->closing = true;
	return true;
}
