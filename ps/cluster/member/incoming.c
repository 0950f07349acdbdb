/* What a member does with each message from the scheduler. */
#include "cluster/member/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Whether each copy that @map puts in this process is on an lcore that it has. */
static bool fits_own_lcores(const struct ps_partition_map *map, const struct ps_membership *info)
{
	for (const struct ps_partition *shard = map->shards; shard < map->shards + map->count; shard++) {
		struct ps_standby standby = ps_standby_on(shard, info->host);

		if ((ps_is_primary(shard, info->host) && shard->primary.lcore >= info->lcores) ||
		    (standby.state != PS_NO_BACKUP && standby.place.lcore >= info->lcores))
			return false;
	}
	return true;
}

static bool on_welcome(struct ps_member *member, const struct ps_message *message)
{
	struct ps_codec codec = ps_codec_reading(message);
	struct ps_membership *info = &member->welcome.membership;

	if (member->welcomed || !ps_code_welcome(&codec, &member->welcome) || info->worker_capacity > PS_MAX_WORKERS ||
	    info->worker_count > info->worker_capacity || info->server_count > PS_MAX_SERVERS ||
	    info->reader_capacity > PS_MAX_READERS || (info->is_reader && info->reader_rank >= info->reader_capacity) ||
	    info->worker_rank < -1 || info->worker_rank >= (int)info->worker_capacity || info->server_rank < -1 ||
	    info->host_capacity > PS_MAX_SERVERS || info->host < -1 || info->host >= (int)info->host_capacity ||
	    info->server_rank >= (int)info->host_capacity || (info->host >= 0) != (info->lcores > 0) ||
	    !ps_code_map(&codec, &member->first_map, info->host_capacity))
		return false;
	info->restored_position = member->welcome.position;
	memset(member->workers_present, true, info->worker_count);
	memset(member->servers_present, true, info->server_count);
	member->welcomed = true;
	if (info->replicas > 1 && !(member->plan.hello.roles & TIL_PS_SCHEDULER) &&
	    !(member->view = ps_view_new(info, message)))
		ps_member_finalize_failure(member, -ENOMEM, "no memory to join the job", false);
	return true;
}

static void keep(struct ps_member *member, struct ps_bytes *place, const struct ps_message *message)
{
	pthread_mutex_lock(&member->lock);
	ps_view_keep(member->view, place, message);
	pthread_mutex_unlock(&member->lock);
}

static bool on_departed_worker(struct ps_member *member, const struct ps_message *message)
{
	if (!member->view || message->rank >= member->welcome.membership.worker_capacity)
		return false;
	struct ps_known_worker *worker = &member->view->workers[message->rank];

	keep(member, message->type == PS_KEPT_STATE ? &worker->state : &worker->position, message);
	return true;
}

static void note_first_map(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	member->has_hosts = true;
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
}

static void note_servers(struct ps_member *member, const struct ps_host *hosts, uint32_t count)
{
	pthread_mutex_lock(&member->lock);
	for (uint32_t rank = 0; rank < count; rank++)
		member->servers_present[rank] = *hosts[rank].endpoint_address;
	pthread_mutex_unlock(&member->lock);
}

static bool on_map(struct ps_member *member, const struct ps_message *message)
{
	struct ps_codec codec = ps_codec_reading(message);
	struct ps_partition_map *map = NULL;
	uint32_t count = message->rank;

	if (count > member->welcome.membership.host_capacity)
		return false;
	struct ps_host *hosts = calloc(count + 1, sizeof(*hosts));
	bool good = hosts;

	for (uint32_t rank = 0; good && rank < count; rank++)
		good = ps_code_host(&codec, &hosts[rank]);
	good = good && ps_code_map(&codec, &map, count) && map->count == member->first_map->count &&
	       fits_own_lcores(map, ps_member_info(member));
	if (good && member->welcome.membership.replicas > 1)
		note_servers(member, hosts, count);
	if (good && member->view)
		keep(member, &member->view->map, message);
	if (good && member->events.map_changed)
		member->events.map_changed(member->events.context, map, hosts, count);
	if (good && message->id)
		ps_control_send(member, &(struct ps_message){.type = PS_MAP_SEEN, .number = map->epoch});
	if (good && !member->has_hosts)
		note_first_map(member);
	free(hosts);
	free(map);
	return good;
}

static void on_end(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	member->ended = true;
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
}

static bool on_checkpoint_message(struct ps_member *member, const struct ps_message *message)
{
	const struct ps_member_events *events = &member->events;

	member->is_held = message->type != PS_RELEASE;
	if (message->type == PS_HOLD)
		events->checkpoint_hold(events->context, message->id);
	else if (message->type == PS_ADVANCE)
		events->checkpoint_advance(events->context, message->id, message->number, message->body,
		                           message->bytes / sizeof(struct ps_round));
	else
		events->checkpoint_release(events->context);
	return true;
}

/* Handles the messages that call ps_member_events, which are valid only once the member has started. */
static bool act_in_job(struct ps_member *member, const struct ps_message *message)
{
	const struct ps_membership *info = &member->welcome.membership;

	pthread_mutex_lock(&member->lock);
	bool started = member->started, over = member->closing || member->failure_is_final;

	pthread_mutex_unlock(&member->lock);
	if (!started || over)
		return over;
	switch (message->type) {
	case PS_MAP:
		return member->welcomed && on_map(member, message);
	case PS_PRESENCE:
		return ps_presence_receive(member, message);
	case PS_MAKE_TABLE:
	case PS_DROP_TABLE:
	case PS_CUT:
		return info->lcores && message->bytes <= PS_MAX_SHORT_BODY && ps_tasks_add(member, message);
	case PS_KEPT_STATE:
	case PS_KEPT_POSITION:
		return info->lcores && on_departed_worker(member, message);
	case PS_BARRIER_NUMBER:
		return ps_requests_number_barrier(member, message);
	case PS_LOAD:
	case PS_SWITCH:
		return info->lcores && member->plan.hello.serves_checkpoints && ps_tasks_add(member, message);
	case PS_HOLD:
	case PS_ADVANCE:
	case PS_RELEASE:
		return info->worker_rank >= 0 && on_checkpoint_message(member, message);
	default:
		return false;
	}
}

static bool act_on_hello_reply(struct ps_member *member, const struct ps_message *message)
{
	char text[TIL_ERROR_MAX];

	if (message->type == PS_REFUSED && member->welcomed) {
		ps_rejoin_refused(member, message);
		return false;
	}
	if (message->type == PS_REFUSED) {
		ps_member_finalize_failure(member, message->status, ps_message_text(message, text, sizeof(text)), true);
		return true;
	}
	if (message->type != PS_ACCEPTED || message->number < PS_MILLISECOND || message->number > TIL_NEVER / 16)
		return false;
	ps_message_text(message, member->welcome.scheduler_name, PS_NAME_SIZE);
	member->heartbeat_ns = message->number;
	member->next_heartbeat_ns = member->now_ns + member->heartbeat_ns;
	member->accepted = true;
	member->scheduler_may_return = message->status > 1;
	if (member->welcomed)
		ps_rejoin_send_view(member);
	return true;
}

bool ps_member_act(struct ps_member *member, const struct ps_message *message)
{
	char text[TIL_ERROR_MAX];

	if (!member->accepted || member->rejoin.phase == PS_REJOIN_ASKED ||
	    (member->rejoin.phase == PS_REJOIN_ACCEPTED && message->type == PS_REFUSED))
		return act_on_hello_reply(member, message);
	switch (message->type) {
	case PS_HEARTBEAT:
		if (message->id)
			ps_control_send(member, &(struct ps_message){.type = PS_HEARTBEAT});
		return true;
	case PS_WELCOME:
		return on_welcome(member, message);
	case PS_REJOINED:
		return ps_rejoin_finish(member);
	case PS_REPLY:
		ps_requests_answer(member, message);
		return true;
	case PS_NOTICE:
		til_log(TIL_LOG_WARNING, "%s", ps_message_text(message, text, sizeof(text)));
		return true;
	case PS_FAILED:
		ps_member_finalize_failure(member, message->status == -EAGAIN ? 0 : message->status,
		                           ps_message_text(message, text, sizeof(text)), true);
		return true;
	case PS_EXITING:
		member->scheduler_exiting = true;
		member->scheduler_exit_status = message->status;
		return true;
	case PS_END:
		on_end(member);
		return true;
	case PS_MAIL:
		ps_mail_deliver(member, message);
		return true;
	default:
		return act_in_job(member, message);
	}
}
