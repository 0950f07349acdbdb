/*
 * Readers, which come and go while the job runs. Only the hosts hear of one, so that they accept its connections and
 * close them when it has gone. Nothing in the job waits for a reader.
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/stack.h>

enum {
	/* Of a host's TIL_MAX_LINKS, readers leave this many for its network ports and for workers that join later. */
	SPARE_LINKS = 8
};

static int check_reach(const struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	const struct ps_control_peer *peer, *local_host = NULL;
	uint32_t local_links = 0;

	TAILQ_FOREACH (peer, &scheduler->peers, link) {
		if (!peer->admitted)
			continue;
		if (ps_shares_host(&peer->hello, hello)) {
			local_host = ps_peer_is_host(peer) ? peer : local_host;
			local_links += !!(peer->hello.roles & (TIL_PS_WORKER | TIL_PS_READER));
		} else if (ps_peer_is_host(peer) && !peer->has_network_port) {
			return til_fail(-ENETUNREACH,
			                "%s has no network port, so only readers on its own host can reach it; set "
			                "`interface` on the job's processes",
			                peer->name);
		}
	}
	if (local_host && local_links >= TIL_MAX_LINKS - SPARE_LINKS)
		return til_fail(-EBUSY,
		                "%s already shares memory with %u workers and readers on its host; close a reader, or "
		                "let threads share one",
		                local_host->name, local_links);
	return 0;
}

int ps_readers_admit(struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	uint32_t capacity = scheduler->config.max_readers;
	bool is_freeing = false;

	if (scheduler->phase != PS_JOB_RUNNING)
		return til_fail(-EAGAIN, scheduler->phase < PS_JOB_RUNNING ? "the job is still starting"
		                                                           : "the job there has ended");
	if (!scheduler->readers && !(scheduler->readers = calloc(capacity + 1, sizeof(*scheduler->readers))))
		return til_fail(-ENOMEM, "the scheduler ran out of memory");

	int status = check_reach(scheduler, hello);

	for (uint32_t rank = 0; !status && rank < capacity; rank++) {
		const struct ps_reader_slot *slot = &scheduler->readers[rank];

		if (!slot->peer && !slot->unconfirmed_hosts && !slot->is_awaited)
			return (int)rank;
		is_freeing |= !slot->peer;
	}
	return status ? status
	              : til_fail(is_freeing ? -EAGAIN : -EBUSY,
	                         "the job takes at most %u readers at once; raise `max-readers` on %s", capacity,
	                         scheduler->local_name);
}

/* What the welcome says of hosts and machines holds for the reader and the hosts alone. */
static void survey_machines(const struct ps_scheduler *scheduler, const struct ps_control_peer *reader,
                            struct ps_control_welcome *welcome)
{
	const struct ps_control_peer *peer;

	welcome->one_machine = welcome->membership.one_host = true;
	TAILQ_FOREACH (peer, &scheduler->peers, link) {
		if (!peer->admitted)
			continue;
		if (ps_peer_is_host(peer)) {
			welcome->one_machine &= ps_shares_machine(&peer->hello, &reader->hello);
			welcome->membership.one_host &= ps_shares_host(&peer->hello, &reader->hello);
		}
		if (ps_shares_machine(&peer->hello, &reader->hello))
			welcome->membership.busy_threads_on_host += !!(peer->roles & (TIL_PS_WORKER | TIL_PS_READER)) +
			                                            (peer->roles & TIL_PS_SERVER ? peer->lcores : 0);
	}
}

void ps_readers_assign(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank)
{
	scheduler->readers[rank].peer = peer;
	scheduler->readers[rank].is_awaited = false;
	peer->reader_rank = rank;
	snprintf(peer->name, sizeof(peer->name), "reader %u (pid %u on %s)", rank, peer->hello.pid,
	         peer->hello.hostname);
}

void ps_readers_welcome(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank)
{
	struct ps_control_welcome welcome = ps_welcome_describe_job(scheduler, peer);
	struct ps_reader_slot *slot = &scheduler->readers[rank];

	ps_readers_assign(scheduler, peer, rank);
	welcome.membership.is_reader = true;
	welcome.membership.reader_rank = rank;
	welcome.membership.incarnation = ++slot->incarnation;
	ps_admission_note_translation(peer, welcome.membership.translation);
	survey_machines(scheduler, peer, &welcome);
	ps_welcome_send(scheduler, peer, &welcome);
}

static void tell_host(struct ps_scheduler *scheduler, struct ps_control_peer *host, uint32_t rank,
                      enum ps_presence presence)
{
	struct ps_reader_slot *slot = &scheduler->readers[rank];

	ps_message_put(&host->out, &(struct ps_message){.type = PS_PRESENCE,
	                                                .id = presence == PS_WORKER_JOINED,
	                                                .status = (int32_t)slot->incarnation,
	                                                .role = TIL_PS_READER,
	                                                .rank = rank,
	                                                .number = presence});
	if (presence != PS_WORKER_JOINED)
		return;
	slot->unconfirmed_hosts++;
	ps_unconfirmed_push(scheduler, &host->unconfirmed_presences, scheduler->worker_capacity + rank);
}

static void tell_hosts(struct ps_scheduler *scheduler, uint32_t rank, enum ps_presence presence)
{
	struct ps_control_peer *host;

	PS_FOREACH_NODE (host, scheduler)
		if (ps_peer_is_host(host))
			tell_host(scheduler, host, rank, presence);
}

void ps_readers_announce_gone(struct ps_scheduler *scheduler, uint32_t rank)
{
	scheduler->readers[rank].is_awaited = false;
	tell_hosts(scheduler, rank, PS_WORKER_LEFT);
}

void ps_readers_brief_host(struct ps_scheduler *scheduler, struct ps_control_peer *host)
{
	for (uint32_t rank = 0; scheduler->readers && rank < scheduler->config.max_readers; rank++)
		if (scheduler->readers[rank].peer && scheduler->readers[rank].peer->started)
			tell_host(scheduler, host, rank, PS_WORKER_JOINED);
}

void ps_readers_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	if (scheduler->phase == PS_JOB_RUNNING)
		tell_hosts(scheduler, peer->reader_rank, PS_WORKER_JOINED);
}

void ps_readers_confirm(struct ps_scheduler *scheduler, uint32_t rank)
{
	struct ps_reader_slot *slot = &scheduler->readers[rank];

	if (!--slot->unconfirmed_hosts && slot->peer && !slot->peer->has_map && scheduler->phase == PS_JOB_RUNNING)
		ps_map_send(scheduler, slot->peer);
}

void ps_readers_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how)
{
	peer->admitted = false;
	scheduler->readers[peer->reader_rank].peer = NULL;
	if (scheduler->phase != PS_JOB_RUNNING)
		return;
	if (!peer->said_goodbye)
		til_log(TIL_LOG_INFO, "%s %s", peer->name, how);
	if (peer->started)
		ps_readers_announce_gone(scheduler, peer->reader_rank);
}

void ps_readers_dismiss(struct ps_scheduler *scheduler, const char *why)
{
	for (uint32_t rank = 0; scheduler->readers && rank < scheduler->config.max_readers; rank++)
		if (scheduler->readers[rank].peer)
			ps_message_put_text(&scheduler->readers[rank].peer->out,
			                    (struct ps_message){.type = PS_FAILED, .status = -ECONNABORTED}, why);
}

bool ps_readers_find_table(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                           const struct ps_message *message)
{
	struct ps_served_table table = {0};
	struct ps_bytes body = {0};
	char name[TIL_PS_NAME_MAX] = "";

	if (!ps_peer_is_reader(peer) || message->bytes >= sizeof(name))
		return false;
	memcpy(name, message->body, message->bytes);

	int status = ps_serves_checkpoints(scheduler) ? ps_serving_find(scheduler, peer, name, &table)
	                                              : ps_registry_find(&scheduler->registry, name, &table);

	if (status) {
		ps_control_peer_reply(peer, message->id, status, 0, til_last_error());
		return true;
	}
	ps_code_spec(&(struct ps_codec){.out = &body}, &table.spec);
	ps_message_put_body(&peer->out, (struct ps_message){.type = PS_REPLY, .id = message->id, .number = table.id},
	                    &body);
	return true;
}
