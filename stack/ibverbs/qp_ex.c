/* The ibv_wr_*() calls. They build a list of ordinary work requests, which ibv_wr_complete() posts. */
#include "layer.h"

enum {
	UD_OPERATIONS = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	RC_OPERATIONS = UD_OPERATIONS | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
	                IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
	                IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
};

struct request {
	struct ibv_send_wr wr;
	struct ibv_sge sges[TIL_MAX_SGE];
	uint8_t inline_data[MAX_INLINE];
};

struct batch {
	pthread_mutex_t lock; /* Held from ibv_wr_start() until the batch is completed or aborted. */
	int error;
	uint32_t count;
	/* As many as the send queue holds. Most programs touch only the first few. */
	struct request requests[];
};

static struct batch *batch_of(struct ibv_qp_ex *ex)
{
	return ((struct qp *)ex)->batch;
}

static const struct ibv_qp_cap *capacity_of(struct ibv_qp_ex *ex)
{
	return &((struct qp *)ex)->attributes.cap;
}

static struct request *newest(struct ibv_qp_ex *ex)
{
	struct batch *batch = batch_of(ex);

	return &batch->requests[batch->count ? batch->count - 1 : 0];
}

static struct ibv_send_wr *add(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode)
{
	struct batch *batch = batch_of(ex);

	if (batch->count < capacity_of(ex)->max_send_wr)
		batch->count++;
	else
		batch->error = ENOMEM;
	struct request *request = newest(ex);

	request->wr = (struct ibv_send_wr){ex->wr_id, NULL,   request->sges,
	                                   0,         opcode, ex->wr_flags & ~(unsigned)IBV_SEND_INLINE};
	if (batch->count > 1)
		request[-1].wr.next = &request->wr;
	return &request->wr;
}

static struct ibv_send_wr *add_rdma(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t address)
{
	struct ibv_send_wr *wr = add(ex, opcode);

	wr->wr.rdma.rkey = rkey;
	wr->wr.rdma.remote_addr = address;
	return wr;
}

static void add_atomic(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t address,
                       uint64_t compare_add, uint64_t swap)
{
	struct ibv_send_wr *wr = add(ex, opcode);

	wr->wr.atomic = (__typeof__(wr->wr.atomic)){address, compare_add, swap, rkey};
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address, uint64_t compare, uint64_t swap)
{
	add_atomic(ex, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, address, compare, swap);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address, uint64_t addend)
{
	add_atomic(ex, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, address, addend, 0);
}

static void wr_rdma_read(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address)
{
	add_rdma(ex, IBV_WR_RDMA_READ, rkey, address);
}

static void wr_rdma_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address)
{
	add_rdma(ex, IBV_WR_RDMA_WRITE, rkey, address);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address, __be32 imm_data)
{
	add_rdma(ex, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address)->imm_data = imm_data;
}

static void wr_send(struct ibv_qp_ex *ex)
{
	add(ex, IBV_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *ex, __be32 imm_data)
{
	add(ex, IBV_WR_SEND_WITH_IMM)->imm_data = imm_data;
}

static void wr_set_ud_addr(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t qp_num, uint32_t qkey)
{
	struct ibv_send_wr *wr = &newest(ex)->wr;

	wr->wr.ud = (__typeof__(wr->wr.ud)){ah, qp_num, qkey};
}

static void wr_set_sge_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_sge *sges)
{
	struct request *request = newest(ex);

	if (count > capacity_of(ex)->max_send_sge) {
		batch_of(ex)->error = EINVAL;
		return;
	}
	for (size_t i = 0; i < count; i++)
		request->sges[i] = sges[i];
	request->wr.num_sge = (int)count;
}

static void wr_set_sge(struct ibv_qp_ex *ex, uint32_t lkey, uint64_t address, uint32_t length)
{
	wr_set_sge_list(ex, 1, &(struct ibv_sge){address, length, lkey});
}

static void wr_set_inline_data_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_data_buf *buffers)
{
	struct request *request = newest(ex);
	size_t length = 0;

	for (size_t i = 0; i < count; length += buffers[i++].length) {
		if (buffers[i].length > capacity_of(ex)->max_inline_data - length) {
			batch_of(ex)->error = EINVAL;
			return;
		}
		if (buffers[i].length)
			memcpy(request->inline_data + length, buffers[i].addr, buffers[i].length);
	}
	request->wr.send_flags |= IBV_SEND_INLINE;
	wr_set_sge(ex, 0, (uintptr_t)request->inline_data, (uint32_t)length);
}

static void wr_set_inline_data(struct ibv_qp_ex *ex, void *address, size_t length)
{
	wr_set_inline_data_list(ex, 1, &(struct ibv_data_buf){address, length});
}

static void wr_start(struct ibv_qp_ex *ex)
{
	struct batch *batch = batch_of(ex);

	pthread_mutex_lock(&batch->lock);
	batch->count = 0;
	batch->error = 0;
}

static void wr_abort(struct ibv_qp_ex *ex)
{
	pthread_mutex_unlock(&batch_of(ex)->lock);
}

static int wr_complete(struct ibv_qp_ex *ex)
{
	struct qp *qp = (struct qp *)ex;
	struct batch *batch = qp->batch;
	struct ibv_send_wr *first = &batch->requests[0].wr, *bad = first;
	int error = batch->error;

	if (!error && batch->count) {
		til_ibv_lock(qp->endpoint);
		error = batch->count > til_qp_send_room(qp->til) ? ENOMEM : post_send_locked(qp, first, &bad);
		/* The requests before the bad one are queued but unsent. Flush them, or a second try would repeat them.
		 */
		if (bad != first)
			til_qp_abort(qp->til, "ibv_wr_complete() met an invalid request after the first of its batch");
		til_ibv_unlock(qp->endpoint);
	}
	pthread_mutex_unlock(&batch->lock);
	return error;
}

int batch_create(struct qp *qp, uint64_t operations)
{
	struct ibv_qp_ex *ex = &qp->ex;

	if (operations & ~(uint64_t)(qp->ibv.qp_type == IBV_QPT_RC ? RC_OPERATIONS : UD_OPERATIONS))
		return EOPNOTSUPP;
	qp->batch = malloc(sizeof(struct batch) + qp->attributes.cap.max_send_wr * sizeof(struct request));
	if (!qp->batch)
		return ENOMEM;
	pthread_mutex_init(&qp->batch->lock, NULL);
	ex->wr_atomic_cmp_swp = wr_atomic_cmp_swp;
	ex->wr_atomic_fetch_add = wr_atomic_fetch_add;
	ex->wr_rdma_read = wr_rdma_read;
	ex->wr_rdma_write = wr_rdma_write;
	ex->wr_rdma_write_imm = wr_rdma_write_imm;
	ex->wr_send = wr_send;
	ex->wr_send_imm = wr_send_imm;
	ex->wr_set_ud_addr = wr_set_ud_addr;
	ex->wr_set_inline_data = wr_set_inline_data;
	ex->wr_set_inline_data_list = wr_set_inline_data_list;
	ex->wr_set_sge = wr_set_sge;
	ex->wr_set_sge_list = wr_set_sge_list;
	ex->wr_start = wr_start;
	ex->wr_complete = wr_complete;
	ex->wr_abort = wr_abort;
	return 0;
}

void batch_destroy(struct batch *batch)
{
	if (batch)
		pthread_mutex_destroy(&batch->lock);
	free(batch);
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *ibv)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_qp_to_qp_ex)(ibv);
	struct qp *qp = (struct qp *)ibv;

	return qp->batch ? &qp->ex : refuse(EOPNOTSUPP);
}
