/* Extended completion queues, which hand out one completion at a time and a field for each call. */
#include "layer.h"

static int next_poll(struct ibv_cq_ex *ex)
{
	struct cq *cq = (struct cq *)ex;
	int taken = poll_cq(&cq->ibv, 1, &cq->current);

	if (taken <= 0)
		return taken ? -taken : ENOENT;
	ex->wr_id = cq->current.wr_id;
	ex->status = cq->current.status;
	return 0;
}

static void end_poll(struct ibv_cq_ex *ex)
{
	pthread_mutex_unlock(&((struct cq *)ex)->polling);
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attributes)
{
	if (attributes && attributes->comp_mask)
		return EINVAL;
	pthread_mutex_lock(&((struct cq *)ex)->polling);
	int error = next_poll(ex);

	if (error)
		end_poll(ex);
	return error;
}

#define DEFINE_READER(type, field)                                                                                     \
	static type read_##field(struct ibv_cq_ex *ex)                                                                 \
	{                                                                                                              \
		return ((struct cq *)ex)->current.field;                                                               \
	}

DEFINE_READER(enum ibv_wc_opcode, opcode)
DEFINE_READER(uint32_t, vendor_err)
DEFINE_READER(uint32_t, byte_len)
DEFINE_READER(__be32, imm_data)
DEFINE_READER(uint32_t, qp_num)
DEFINE_READER(uint32_t, src_qp)
DEFINE_READER(unsigned, wc_flags)
DEFINE_READER(uint32_t, slid)
DEFINE_READER(uint8_t, sl)
DEFINE_READER(uint8_t, dlid_path_bits)

struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attributes)
{
	uint32_t flags = attributes->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attributes->flags : 0;

	if (attributes->comp_mask & ~(uint32_t)IBV_CQ_INIT_ATTR_MASK_FLAGS ||
	    flags & ~(uint32_t)IBV_CREATE_CQ_ATTR_SINGLE_THREADED ||
	    attributes->wc_flags & ~(uint64_t)IBV_WC_STANDARD_FLAGS)
		return refuse(EOPNOTSUPP);
	struct ibv_cq_ex *ex = (struct ibv_cq_ex *)create_cq(context, attributes);

	if (!ex)
		return NULL;
	ex->start_poll = start_poll;
	ex->next_poll = next_poll;
	ex->end_poll = end_poll;
	ex->read_opcode = read_opcode;
	ex->read_vendor_err = read_vendor_err;
	ex->read_byte_len = read_byte_len;
	ex->read_imm_data = read_imm_data;
	ex->read_qp_num = read_qp_num;
	ex->read_src_qp = read_src_qp;
	ex->read_wc_flags = read_wc_flags;
	ex->read_slid = read_slid;
	ex->read_sl = read_sl;
	ex->read_dlid_path_bits = read_dlid_path_bits;
	return ex;
}
