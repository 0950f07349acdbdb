#include "worker/state.h"

#include <string.h>

static struct ps_subrequest **subrequests_of(const struct ps_worker *worker)
{
	return worker->subrequests.data;
}

/* Each subrequest is answered by one SEND, and a long answer by more. With replicas each connection may also be told to
 * pause and to go on. */
static void reserve_receives(const struct ps_worker *worker, struct ps_transport *transport)
{
	if (transport && transport->ops->reserve_receives)
		transport->ops->reserve_receives(transport,
		                                 worker->subrequest_count + worker->further_sends +
		                                         (worker->redials ? 4 * worker->options.shard_count : 0));
}

__attribute__((cold)) static struct ps_subrequest *allocate(struct ps_worker *worker, uint32_t shard)
{
	struct ps_subrequest *sub;

	if (worker->subrequest_count == PS_SUBREQUEST_INDEX_MASK) {
		til_fail(-E2BIG, "more than %d exchanges are open at once; wait for some requests",
		         PS_SUBREQUEST_INDEX_MASK);
		return NULL;
	}
	if (ps_buffer_reserve(&worker->subrequests, (worker->subrequest_count + 1) * sizeof(struct ps_subrequest *)) ||
	    !(sub = calloc(1, sizeof(*sub)))) {
		til_fail(-ENOMEM, "out of memory for a request");
		return NULL;
	}
	sub->id = worker->subrequest_count + 1;
	subrequests_of(worker)[worker->subrequest_count++] = sub;
	reserve_receives(worker, worker->shards[shard].transport);
	return sub;
}

struct ps_subrequest *ps_subrequest_create(struct til_ps_request *request, uint32_t shard, enum ps_op op,
                                           uint32_t target)
{
	struct ps_worker *worker = request->worker;
	struct ps_subrequest *sub = LIST_FIRST(&worker->spare_subrequests);

	if (sub)
		LIST_REMOVE(sub, sibling);
	else if (!(sub = allocate(worker, shard)))
		return NULL;
	sub->id += 1u << PS_SUBREQUEST_INDEX_BITS;
	sub->request = request;
	sub->conn = &worker->conns[2 * shard + request->urgent];
	sub->conn->subrequests++;
	sub->header = (struct ps_header){PS_MAGIC, (uint8_t)op, .request = sub->id, .target = target};
	sub->tx = (struct ps_send_state){.header_bytes = sizeof(sub->header)};
	sub->rx = (struct ps_receive_state){0};
	LIST_INSERT_HEAD(&request->subrequests, sub, sibling);
	return sub;
}

void ps_subrequest_expect_sends(struct ps_subrequest *sub, uint64_t bytes)
{
	struct til_ps_request *request = sub->request;
	uint64_t further = bytes / (PS_SEND_MAX - PS_HEADER_MAX);

	if (!further)
		return;
	request->further_sends += further;
	request->worker->further_sends += further;
	reserve_receives(request->worker, sub->conn->shard->transport);
}

void ps_request_forget_sends(struct til_ps_request *request)
{
	request->worker->further_sends -= request->further_sends;
	request->further_sends = 0;
}

void ps_subrequest_add_extension(struct ps_subrequest *sub, const void *extension, size_t bytes)
{
	assert(sub->tx.header_bytes + bytes <= PS_HEADER_MAX);
	memcpy(sub->header_and_extensions + sub->tx.header_bytes, extension, bytes);
	sub->tx.header_bytes += (uint32_t)bytes;
}

void ps_subrequest_free(struct ps_subrequest *sub)
{
	struct ps_worker_conn *conn = sub->conn;

	ps_subrequest_close_window(sub, false);
	if (sub->tx.queued)
		TAILQ_REMOVE(&conn->outgoing, sub, outgoing);
	if (sub->request) {
		LIST_REMOVE(sub, sibling);
		conn->subrequests--;
	}
	sub->conn = NULL;
	LIST_INSERT_HEAD(&conn->worker->spare_subrequests, sub, sibling);
}

void ps_subrequest_try_finish(struct ps_subrequest *sub)
{
	struct til_ps_request *request = sub->request;

	if (!sub->rx.answered || sub->tx.unacknowledged || sub->tx.queued)
		return;
	if (sub->rx.is_kept)
		ps_failover_forget(sub);
	ps_subrequest_free(sub);
	if (request && LIST_EMPTY(&request->subrequests))
		ps_request_end(request);
}

void ps_subrequests_free_all(struct ps_worker *worker)
{
	for (uint32_t index = 0; index < worker->subrequest_count; index++)
		if (subrequests_of(worker)[index]->conn)
			ps_subrequest_free(subrequests_of(worker)[index]);
}

void ps_subrequests_destroy(struct ps_worker *worker)
{
	for (uint32_t index = 0; index < worker->subrequest_count; index++)
		free(subrequests_of(worker)[index]);
	ps_buffer_free(&worker->subrequests);
}
