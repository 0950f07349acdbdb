/* What a member does when a worker, reader or server comes or goes. */
#include "cluster/member/internal.h"

static void announce(struct ps_member *member, uint32_t rank, enum ps_presence presence, uint32_t incarnation)
{
	const struct ps_membership *info = ps_member_info(member);

	if (info->lcores || info->worker_rank >= 0)
		member->events.presence(member->events.context, rank, presence, incarnation);
}

/*
 * @rank counts the readers after the workers. A restarted scheduler says everything again, and cannot know which
 * news each node has missed. So a repeat is passed over, and a missed departure is made up for.
 */
static void change(struct ps_member *member, uint32_t rank, enum ps_presence presence, uint32_t incarnation)
{
	struct ps_known_presence before = {0};

	pthread_mutex_lock(&member->lock);
	if (member->view) {
		before = member->view->presences[rank];
		member->view->presences[rank] = (struct ps_known_presence){
		        true, before.initial_left || (presence == PS_WORKER_LEFT && !incarnation), presence,
		        incarnation};
	}
	if (rank < ps_member_info(member)->worker_capacity)
		member->workers_present[rank] = presence == PS_WORKER_JOINED;
	pthread_mutex_unlock(&member->lock);
	if (before.is_known && before.presence == presence && before.incarnation == incarnation)
		return;
	if (before.is_known && before.presence == PS_WORKER_JOINED && presence == PS_WORKER_JOINED && member->has_hosts)
		announce(member, rank, PS_WORKER_DIED, before.incarnation);
	announce(member, rank, presence, incarnation);
}

void ps_presence_note_finished(struct ps_member *member)
{
	int rank;

	while (member->events.find_finished && (rank = member->events.find_finished(member->events.context)) >= 0 &&
	       member->workers_present[rank]) {
		struct ps_message news = {.type = PS_PRESENCE,
		                          .status = (int32_t)member->view->presences[rank].incarnation,
		                          .role = TIL_PS_WORKER,
		                          .rank = (uint32_t)rank,
		                          .number = PS_WORKER_LEFT};

		change(member, news.rank, PS_WORKER_LEFT, (uint32_t)news.status);
		/* It is too late for the view, and the new scheduler is waiting for that worker. */
		pthread_mutex_lock(&member->lock);
		if (member->rejoin.phase == PS_REJOIN_ACCEPTED)
			ps_message_put(&member->out, &news);
		pthread_mutex_unlock(&member->lock);
	}
}

bool ps_presence_receive(struct ps_member *member, const struct ps_message *message)
{
	const struct ps_membership *info = ps_member_info(member);
	enum ps_presence presence = (enum ps_presence)message->number;

	if (message->number > PS_WORKER_DIED)
		return false;
	if (message->role == TIL_PS_WORKER && message->rank < info->worker_capacity) {
		change(member, message->rank, presence, (uint32_t)message->status);
	} else if (message->role == TIL_PS_READER && info->lcores && message->rank < info->reader_capacity) {
		change(member, info->worker_capacity + message->rank, presence, (uint32_t)message->status);
	} else if (message->role == TIL_PS_SERVER && message->rank < info->host_capacity) {
		pthread_mutex_lock(&member->lock);
		member->servers_present[message->rank] = presence == PS_WORKER_JOINED;
		pthread_mutex_unlock(&member->lock);
	} else {
		return false;
	}
	if (message->id)
		ps_control_send(
		        member,
		        &(struct ps_message){.type = PS_PRESENCE_SEEN, .role = message->role, .rank = message->rank});
	return true;
}
