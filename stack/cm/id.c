/* Ids: making, finding and freeing them. */
#include "cm/cm.h"

#include <errno.h>
#include <stdlib.h>

int til_cm_create(struct til_stack *stack)
{
	stack->cm = calloc(1, sizeof(*stack->cm));
	if (!stack->cm || til_table_init(&stack->cm->by_local_id, 32 - TIL_LCORE_BITS))
		return til_fail(-ENOMEM, "out of memory for the connection manager");
	/* New with every start, so that Linux does not take a restarted process's requests for stale ones. */
	stack->cm->guid = til_random(&stack->random_state);
	return stack->options.lcore == 0 ? path_service_start(stack) : 0;
}

void til_cm_free(struct til_stack *stack)
{
	if (!stack->cm)
		return;
	for (struct til_cm_id *id = LIST_FIRST(&stack->cm->all), *next; id; id = next) {
		next = LIST_NEXT(id, among_all);
		if (id->qp)
			til_qp_observe(id->qp, NULL, NULL);
		cm_free_id(id);
	}
	path_service_free(stack);
	til_table_free(&stack->cm->by_local_id);
	free(stack->cm);
	stack->cm = NULL;
}

struct til_cm_id *cm_new_id(struct til_stack *stack, enum cm_state state, til_cm_handler_fn *handler, void *context)
{
	struct til_cm_id *id = malloc(sizeof(*id));
	uint32_t key;

	if (!id || til_table_insert(&stack->cm->by_local_id, id, &stack->random_state, &key)) {
		free(id);
		til_fail(-ENOMEM, "out of memory for one more connection");
		return NULL;
	}
	*id = (struct til_cm_id){
	        .stack = stack,
	        .state = state,
	        .handler = handler,
	        .context = context,
	        .port_space = TIL_CM_TCP,
	        .local_id = key << TIL_LCORE_BITS | stack->options.lcore,
	        .timer.fire = cm_on_timer,
	        .attributes.size = sizeof(id->attributes),
	};
	LIST_INSERT_HEAD(&stack->cm->all, id, among_all);
	stack->cm->id_count++;
	return id;
}

void cm_free_id(struct til_cm_id *id)
{
	struct til_cm *cm = id->stack->cm;

	if (id->state == CM_LISTENING)
		cm_unbind(id);
	cm_unindex(id);
	til_timer_cancel(&id->stack->timers, &id->timer);
	til_table_remove(&cm->by_local_id, id->local_id >> TIL_LCORE_BITS);
	LIST_REMOVE(id, among_all);
	cm->id_count--;
	free(id);
}

void cm_set_state(struct til_cm_id *id, enum cm_state state)
{
	id->stack->cm->established_count += (state == CM_ESTABLISHED) - (id->state == CM_ESTABLISHED);
	id->state = state;
	til_timer_cancel(&id->stack->timers, &id->timer);
}

/* The hash includes the address, because all Linux hosts start with the same queue-pair numbers. */
static unsigned bucket_of(const struct til_address *peer, uint32_t number)
{
	return (unsigned)((number + ((uint64_t)be32toh(til_load32(peer->ip + 12)) << 24)) *
	                          UINT64_C(0x9e3779b97f4a7c15) >>
	                  40) %
	       CM_BUCKETS;
}

static bool is_from(const struct til_cm_id *id, const struct til_address *source)
{
	return memcmp(id->attributes.peer.ip, source->ip, sizeof(source->ip)) == 0;
}

static bool is_in_port_space(const struct til_cm_id *id, const struct cm_mad *mad)
{
	bool is_lookup = be16toh(mad->attribute) == CM_SIDR_REQ || be16toh(mad->attribute) == CM_SIDR_REP;

	return is_lookup == (id->port_space == TIL_CM_UDP);
}

void cm_index(struct til_cm_id *id)
{
	struct til_cm *cm = id->stack->cm;
	const struct til_address *peer = &id->attributes.peer;
	struct cm_id_list *same_qp = &cm->by_remote_qp[bucket_of(peer, id->attributes.dest_qp_num)];
	struct til_cm_id *older;

	LIST_FOREACH (older, same_qp, by_remote_qp)
		if (older->has_qp && id->port_space == TIL_CM_TCP &&
		    older->attributes.dest_qp_num == id->attributes.dest_qp_num && is_from(older, peer) &&
		    older->attributes.peer.udp_port == peer->udp_port)
			cm_supersede(older);
	LIST_INSERT_HEAD(same_qp, id, by_remote_qp);
	LIST_INSERT_HEAD(&cm->by_remote_id[bucket_of(peer, id->remote_id)], id, by_remote_id);
	id->indexed = true;
	if (id->tillite_peer)
		til_sharing_note_owner(id->stack, peer, id->attributes.dest_qp_num, id->unbatched);
}

void cm_unindex(struct til_cm_id *id)
{
	if (!id->indexed)
		return;
	LIST_REMOVE(id, by_remote_id);
	LIST_REMOVE(id, by_remote_qp);
	id->indexed = false;
}

bool cm_has_room_for_request(struct til_stack *stack)
{
	bool has_room = stack->cm->id_count - stack->cm->established_count < CM_MAX_PENDING;

	til_counter_add(&stack->counters.drop_cm_backlog, !has_room);
	return has_room;
}

struct til_cm_id *cm_find_local(const struct cm_arrival *arrival, uint32_t local_id)
{
	struct til_cm_id *id = til_table_find(&arrival->stack->cm->by_local_id, local_id >> TIL_LCORE_BITS);

	if (!id || id->local_id != local_id || id->state == CM_LISTENING || !is_from(id, &arrival->source))
		return NULL;
	if (!is_in_port_space(id, arrival->mad))
		return NULL;
	return id->state == CM_REQ_SENT || id->remote_id == arrival->sender_id ? id : NULL;
}

struct til_cm_id *cm_find_remote(const struct cm_arrival *arrival)
{
	bool is_request = be16toh(arrival->mad->attribute) == CM_REQ;
	struct til_cm_id *id;

	LIST_FOREACH (id, &arrival->stack->cm->by_remote_id[bucket_of(&arrival->source, arrival->sender_id)],
	              by_remote_id)
		if (!id->active && id->remote_id == arrival->sender_id && is_from(id, &arrival->source) &&
		    is_in_port_space(id, arrival->mad) && (!is_request || id->remote_guid == arrival->mad->req.guid))
			return id;
	return NULL;
}

void cm_notify(struct til_cm_id *id, struct til_cm_event event)
{
	til_cm_handler_fn *handler = id->handler;

	event.id = id;
	event.peer = id->attributes.peer;
	if (event.type != TIL_CM_CONNECT_REQUEST && event.type != TIL_CM_CONNECT_RESPONSE &&
	    event.type != TIL_CM_ESTABLISHED)
		id->handler = NULL;
	if (handler)
		handler(id->context, &event);
}

void cm_establish(struct til_cm_id *id, const void *private_data, uint32_t private_length)
{
	cm_set_state(id, CM_ESTABLISHED);
	til_counter_add(&id->stack->counters.cm_established, 1);
	cm_keep_alive(id);
	cm_notify(id, (struct til_cm_event){.type = TIL_CM_ESTABLISHED,
	                                    .private_data = private_data,
	                                    .private_length = private_length});
}

uint32_t til_cm_path_mtu(const struct til_cm_id *id)
{
	return id->attributes.path_mtu;
}

int til_cm_terms(const struct til_cm_id *id, struct til_cm_terms *out)
{
	const struct til_qp_attributes *attributes = &id->attributes;
	struct til_cm_terms terms = {
	        .size = out->size,
	        .peer = attributes->peer,
	        .peer_service = id->active ? id->service : id->peer_service,
	        .peer_qp_num = attributes->dest_qp_num,
	        .qkey = id->qkey,
	        .peer_has_srq = id->peer_has_srq,
	        .traffic_class = id->traffic_class,
	        .rq_psn = attributes->rq_psn,
	        .sq_psn = attributes->sq_psn,
	        .path_mtu = attributes->path_mtu,
	        .max_dest_rd_atomic = attributes->max_dest_rd_atomic,
	        .max_rd_atomic = attributes->max_rd_atomic,
	        .min_rnr_timer = attributes->min_rnr_timer,
	        .timeout = attributes->timeout,
	        .retry_cnt = attributes->retry_cnt,
	        .rnr_retry = attributes->rnr_retry,
	};

	if (out->size < sizeof(out->size))
		return til_fail(-EINVAL, "struct til_cm_terms has size %zu; set it to sizeof(struct til_cm_terms)",
		                out->size);
	memcpy(out, &terms, til_min(out->size, sizeof(terms)));
	return 0;
}

void til_cm_set_handler(struct til_cm_id *id, til_cm_handler_fn *handler, void *context)
{
	if (id->handler)
		id->handler = handler;
	id->context = context;
}
