#include "fake_nic.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

enum {
	RING = 8192,
	MOST_EVENTS = 64
};

struct fake_nic nic = {.max_srq_wr = 32767, .pinnable_bytes = SIZE_MAX};

static struct receive {
	uint64_t wr_id;
	struct ibv_sge sge;
} receives[RING];
static struct ibv_wc completions[RING];
static struct rdma_cm_event events[MOST_EVENTS];
static unsigned first_receive, completion_count, first_event, next_event, srq_capacity, last_queue_pair;
static struct ibv_cq cq;

static int post_receive(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused)
{
	(void)srq;
	*refused = wr;
	if (nic.receives == srq_capacity)
		return ENOMEM;
	receives[(first_receive + nic.receives++) % RING] = (struct receive){wr->wr_id, *wr->sg_list};
	return 0;
}

bool fake_nic_receive(uint32_t queue_pair, uint32_t value)
{
	if (!nic.receives)
		return false;

	const struct receive *receive = &receives[first_receive++ % RING];

	nic.receives--;
	memcpy((void *)(uintptr_t)receive->sge.addr, &value, sizeof(value));
	cr_assert_lt(completion_count, (unsigned)cq.cqe, "the completion queue overflows");
	completions[completion_count++] =
	        (struct ibv_wc){.wr_id = receive->wr_id, .byte_len = sizeof(value), .qp_num = queue_pair};
	return true;
}

static int poll_completions(struct ibv_cq *queue, int room, struct ibv_wc *out)
{
	unsigned count = completion_count < (unsigned)room ? completion_count : (unsigned)room;

	(void)queue;
	memcpy(out, completions, count * sizeof(*out));
	completion_count -= count;
	memmove(completions, completions + count, completion_count * sizeof(*out));
	return (int)count;
}

static struct ibv_device device = {.name = "fake0"};
static struct ibv_context context = {&device, {.poll_cq = poll_completions, .post_srq_recv = post_receive}};

void rdma_destroy_qp(struct rdma_cm_id *id)
{
	unsigned kept = 0;

	for (unsigned i = 0; i < completion_count; i++)
		if (completions[i].qp_num != id->qp->qp_num)
			completions[kept++] = completions[i];
	completion_count = kept;
	nic.queue_pairs--;
	free(id->qp);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t bytes, uint64_t iova, unsigned access)
{
	bool faults = address == nic.read_only && access & IBV_ACCESS_LOCAL_WRITE;

	(void)iova;
	if (faults || nic.pinned_bytes + bytes > nic.pinnable_bytes) {
		errno = faults ? EFAULT : ENOMEM;
		return NULL;
	}

	struct ibv_mr *mr = malloc(sizeof(*mr));

	cr_assert(mr);
	*mr = (struct ibv_mr){&context, pd, address, bytes};
	nic.regions++;
	nic.ordered_regions += !(access & IBV_ACCESS_RELAXED_ORDERING);
	nic.pinned_bytes += bytes;
	return mr;
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *address, size_t bytes, int access)
{
	return ibv_reg_mr_iova2(pd, address, bytes, 0, (unsigned)access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	nic.regions--;
	nic.pinned_bytes -= mr->length;
	free(mr);
	return 0;
}

static int announce(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	events[next_event++ % MOST_EVENTS] = (struct rdma_cm_event){.id = id, .event = type};
	return 0;
}

/* The rest only make objects, or succeed. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

int ibv_query_device(struct ibv_context *of, struct ibv_device_attr *attributes)
{
	*attributes = (struct ibv_device_attr){.max_srq_wr = nic.max_srq_wr};
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *of)
{
	static struct ibv_pd pd = {&context};

	return &pd;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *of)
{
	static struct ibv_comp_channel channel;

	channel.fd = eventfd(0, 0);
	return &channel;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *of, int size, void *own, struct ibv_comp_channel *channel, int vector)
{
	cq = (struct ibv_cq){.context = &context, .cqe = size};
	return &cq;
}

int ibv_resize_cq(struct ibv_cq *queue, int size)
{
	queue->cqe = size;
	return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attributes)
{
	static struct ibv_srq srq = {&context};

	srq_capacity = attributes->attr.max_wr;
	errno = EINVAL;
	return srq_capacity <= (unsigned)nic.max_srq_wr ? &srq : NULL;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	cr_expect_eq(nic.queue_pairs, 0, "a shared receive queue cannot go before its queue pairs");
	return 0;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	static struct rdma_event_channel channel;

	channel.fd = eventfd(0, 0);
	return &channel;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *own, enum rdma_port_space space)
{
	cr_assert(*id = malloc(sizeof(**id)));
	**id = (struct rdma_cm_id){.verbs = &context, .context = own};
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	free(id);
	return 0;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
	cr_assert(id->qp = calloc(1, sizeof(*id->qp)));
	id->qp->qp_num = ++last_queue_pair;
	nic.queue_pairs++;
	return 0;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	if (first_event == next_event)
		return -1;
	*event = &events[first_event++ % MOST_EVENTS];
	return 0;
}

/* clang-format off */
int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *from, struct sockaddr *to, int ms)
{ return announce(id, RDMA_CM_EVENT_ADDR_RESOLVED); }
int rdma_resolve_route(struct rdma_cm_id *id, int ms) { return announce(id, RDMA_CM_EVENT_ROUTE_RESOLVED); }
int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *how) { return announce(id, RDMA_CM_EVENT_ESTABLISHED); }
int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t bytes) { return 0; }
int rdma_ack_cm_event(struct rdma_cm_event *event) { return 0; }
int rdma_disconnect(struct rdma_cm_id *id) { return 0; }
void rdma_destroy_event_channel(struct rdma_event_channel *channel) {}
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask) { return 0; }
int ibv_destroy_cq(struct ibv_cq *queue) { return 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return 0; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return 0; }
/* clang-format on */
/* NOLINTEND(misc-unused-parameters) */
