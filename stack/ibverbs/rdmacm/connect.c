/* Listening, connecting and disconnecting, and the stack's events as rdma_cm's. */
#include "rdmacm.h"

enum {
	MOST_RETRIES = 7 /* Of an RNR NAK, this means no limit. */
};

static struct til_cm_terms terms_of(const struct til_cm_id *connection)
{
	struct til_cm_terms terms = {.size = sizeof(terms)};

	til_cm_terms(connection, &terms);
	return terms;
}

static struct rdma_cm_event describe(struct cma_id *id, const struct til_cm_event *from)
{
	struct til_cm_terms terms = terms_of(from->id);
	struct rdma_cm_event event = {.id = &id->id};

	if (id->id.ps == RDMA_PS_UDP)
		event.param.ud = (struct rdma_ud_param){
		        .ah_attr = cma_address_vector(id), .qp_num = terms.peer_qp_num, .qkey = terms.qkey};
	else
		event.param.conn = (struct rdma_conn_param){
		        .responder_resources = terms.max_dest_rd_atomic,
		        .initiator_depth = terms.max_rd_atomic,
		        .retry_count = terms.retry_cnt,
		        .rnr_retry_count = terms.rnr_retry,
		        .srq = terms.peer_has_srq,
		        .qp_num = terms.peer_qp_num,
		};
	/* Both kinds of parameters begin with these two. */
	event.param.conn.private_data = from->private_data;
	event.param.conn.private_data_len = (uint8_t)from->private_length;
	return event;
}

static void on_event(void *context, const struct til_cm_event *from)
{
	static const enum rdma_cm_event_type types[] = {
	        [TIL_CM_CONNECT_RESPONSE] = RDMA_CM_EVENT_CONNECT_RESPONSE,
	        [TIL_CM_ESTABLISHED] = RDMA_CM_EVENT_ESTABLISHED,
	        [TIL_CM_REJECTED] = RDMA_CM_EVENT_REJECTED,
	        [TIL_CM_UNREACHABLE] = RDMA_CM_EVENT_UNREACHABLE,
	        [TIL_CM_DISCONNECTED] = RDMA_CM_EVENT_DISCONNECTED,
	};
	struct rdma_cm_event event = describe(context, from);
	bool is_intended = from->orderly || from->reject_reason == TIL_CM_REJECT_BY_PROGRAM;

	event.event = types[from->type];
	if (from->type == TIL_CM_REJECTED || from->type == TIL_CM_UNREACHABLE)
		event.status = from->reject_reason ? from->reject_reason : -ETIMEDOUT;
	if (from->diagnosis)
		til_log(is_intended ? TIL_LOG_DEBUG : TIL_LOG_WARNING, "%s", from->diagnosis);
	if (cma_post(&event))
		til_log(TIL_LOG_ERROR, "out of memory for an rdma_cm event, which is lost");
}

static void on_request(void *context, const struct til_cm_event *from)
{
	struct cma_id *listener = context;
	struct til_cm_terms terms = terms_of(from->id);
	bool is_local = !memcmp(terms.peer.ip, cma_device()->gid.ip, sizeof(terms.peer.ip));
	bool is_welcome = is_local || !cma_is_loopback(&listener->id.route.addr.src_addr);
	struct cma_id *id = is_welcome ? cma_new_id(listener->id.ps) : NULL;

	if (!id) {
		til_cm_destroy(from->id);
		return;
	}
	id->state = CMA_REQUESTED;
	id->listener = listener;
	id->tos = listener->tos ? listener->tos : terms.traffic_class;
	id->ack_timeout = listener->ack_timeout;
	cma_attach(id);
	cma_describe_request(id, listener, &terms);

	struct rdma_cm_event event = describe(id, from);

	event.event = RDMA_CM_EVENT_CONNECT_REQUEST;
	event.listen_id = &listener->id;
	id->connection = from->id;
	til_cm_set_handler(from->id, on_event, id);
	if (!cma_post(&event))
		return;
	til_cm_destroy(from->id);
	id->connection = NULL; /* So that destroying it does not take the loop's lock again. */
	rdma_destroy_id(&id->id);
}

int rdma_listen(struct rdma_cm_id *public, int backlog)
{
	struct cma_id *id = cma_id_of(public);

	(void)backlog;
	if (id->state == CMA_IDLE && rdma_bind_addr(public, (struct sockaddr *)&(struct sockaddr_in){AF_INET}))
		return -1;
	if (!id->service || (id->state != CMA_BOUND && id->state != CMA_LISTENING))
		return cma_result(EINVAL);
	cma_lock();
	id->state = CMA_LISTENING;

	int error = til_cm_listen_on(id->service, on_request, id);

	cma_unlock();
	return cma_result(error);
}

/* Without @given, rdma_cm asks for the most of everything. Larger values than the wire can carry mean the most too. */
static struct til_cm_options options_for(const struct cma_id *id, const struct rdma_conn_param *given)
{
	static const struct rdma_conn_param most = {
	        NULL, 0, RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH, 0, MOST_RETRIES, MOST_RETRIES};
	const struct rdma_conn_param *parameters = given ? given : &most;
	const struct ibv_qp *qp = id->id.qp;

	return (struct til_cm_options){
	        .size = sizeof(struct til_cm_options),
	        .private_data = parameters->private_data,
	        .private_length = parameters->private_data ? parameters->private_data_len : 0,
	        .literal_depths = true,
	        .responder_resources = parameters->responder_resources,
	        .initiator_depth = parameters->initiator_depth,
	        .ack_timeout = id->ack_timeout,
	        .transmissions = (uint8_t)(til_min(parameters->retry_count, MOST_RETRIES) + 1),
	        .rnr_transmissions = parameters->rnr_retry_count < MOST_RETRIES ? parameters->rnr_retry_count + 1 : 0,
	        .qp_num = qp ? qp->qp_num : parameters->qp_num,
	        .qkey = RDMA_UDP_QKEY,
	        .has_srq = qp ? qp->srq != NULL : parameters->srq,
	        .port_space = (enum til_cm_port_space)id->id.ps,
	        .source_port = be16toh(id->id.route.addr.src_sin.sin_port),
	        .traffic_class = id->tos,
	};
}

/* errno cannot say what was wrong, so the log does. */
static int explain(int error)
{
	if (error)
		til_log(TIL_LOG_WARNING, "%s", til_last_error());
	return cma_result(error == -ENOTCONN ? EINVAL : error);
}

int rdma_connect(struct rdma_cm_id *public, struct rdma_conn_param *parameters)
{
	struct cma_id *id = cma_id_of(public);

	if (id->state != CMA_ROUTE_RESOLVED || (public->ps == RDMA_PS_TCP && !public->qp && !parameters))
		return cma_result(EINVAL);
	if (cma_start())
		return -1;

	struct til_cm_options options = options_for(id, parameters);
	struct til_address peer = cma_peer(id);
	struct til_stack *stack = cma_lock();
	int error = til_cm_request(stack, &peer, be16toh(rdma_get_dst_port(public)), &options, on_event, id,
	                           &id->connection);

	if (!error)
		id->state = CMA_STARTED;
	cma_unlock();
	return error ? explain(error) : cma_complete(id);
}

int rdma_accept(struct rdma_cm_id *public, struct rdma_conn_param *parameters)
{
	struct cma_id *id = cma_id_of(public);

	if (id->state != CMA_REQUESTED || !id->connection || (!public->qp && !parameters))
		return cma_result(EINVAL);

	struct til_cm_options options = options_for(id, parameters);
	int error = cma_ready_queue_pair(id, options.initiator_depth);

	if (error)
		return cma_result(error);
	cma_lock();
	if (!(error = til_cm_accept(id->connection, NULL, &options)))
		id->state = CMA_STARTED;
	cma_unlock();
	if (!error)
		return public->ps == RDMA_PS_UDP ? 0 : cma_complete(id);
	cma_stop_queue_pair(id);
	return explain(error);
}

int rdma_reject(struct rdma_cm_id *public, const void *private_data, uint8_t size)
{
	struct cma_id *id = cma_id_of(public);

	if (!id->connection)
		return cma_result(EINVAL);
	cma_lock();

	int error = til_cm_reject(id->connection, private_data, private_data ? size : 0);

	id->has_ended |= !error;
	cma_unlock();
	return explain(error);
}

/* Returns 0, or a negative errno. */
static int confirm(struct cma_id *id)
{
	if (!id->connection)
		return -ENOTCONN;
	cma_lock();

	int error = til_cm_establish(id->connection);

	cma_unlock();
	return error;
}

int rdma_establish(struct rdma_cm_id *public)
{
	return cma_result(public->qp || confirm(cma_id_of(public)) ? EINVAL : 0);
}

/* With a queue pair, the program hears of the response only once it has been confirmed. */
static void take_response(struct cma_id *id, struct rdma_cm_event *event)
{
	int error = cma_ready_queue_pair(id, RDMA_MAX_INIT_DEPTH);

	event->event = error ? RDMA_CM_EVENT_CONNECT_ERROR : RDMA_CM_EVENT_ESTABLISHED;
	event->status = -error;
	if (error)
		rdma_reject(&id->id, NULL, 0);
	else
		confirm(id); /* If that fails, the peer has ended the connection, and the event for that is next. */
}

void cma_act_on(struct rdma_cm_event *event)
{
	struct cma_id *id = cma_id_of(event->id);

	if (event->event == RDMA_CM_EVENT_CONNECT_RESPONSE && id->id.qp)
		take_response(id, event);
	if (event->event == RDMA_CM_EVENT_REJECTED || event->event == RDMA_CM_EVENT_CONNECT_ERROR)
		cma_stop_queue_pair(id);
	id->has_ended |= event->event == RDMA_CM_EVENT_REJECTED || event->event == RDMA_CM_EVENT_UNREACHABLE ||
	                 event->event == RDMA_CM_EVENT_DISCONNECTED;
}

int rdma_disconnect(struct rdma_cm_id *public)
{
	struct cma_id *id = cma_id_of(public);

	cma_stop_queue_pair(id);
	if (!id->connection || public->ps == RDMA_PS_UDP)
		return cma_result(EINVAL);
	cma_lock();

	int error = til_cm_disconnect(id->connection);

	cma_unlock();
	if (error)
		return cma_result(EINVAL);
	return id->is_synchronous && !id->has_ended ? cma_complete(id) : 0;
}

/* It reports a first packet that overtook the peer's confirmation. The stack asks for that again by itself. */
int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	return cma_result(cma_id_of(id)->connection && event == IBV_EVENT_COMM_EST ? 0 : EINVAL);
}
