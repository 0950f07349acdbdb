/* Receive queues. Each frame takes one descriptor, or is dropped and counted if none is posted. */
#include "device.h"

#include <linux/if_ether.h>
#include <netinet/in.h>

enum {
	ADDRESS_BYTES = 2 * ETH_ALEN,
	VLAN_TAG_BYTES = 4,
	/* Flags of a completion. */
	VLAN_STRIPPED = 1 << 0,
	IS_IPV6 = 1 << 2,
	IS_IPV4 = 1 << 3,
	IS_UDP = 1 << 5
};

/* Completions of one queue, which are reported together so that they can be compressed. */
struct batch {
	struct wq *rq;
	struct mlx5_cqe64 cqes[BURST];
	unsigned count;
};

static void report(struct batch *batch)
{
	if (batch->count)
		cq_complete(object_find(batch->rq->object.device, OBJECT_CQ, batch->rq->object.target), batch->cqes,
		            batch->count);
	batch->count = 0;
}

static uint8_t header_flags(const struct frame *frame)
{
	unsigned type = frame->data[ADDRESS_BYTES] << 8 | frame->data[ADDRESS_BYTES + 1];
	const uint8_t *ip = frame->data + ETH_HLEN;

	if (type == ETH_P_IP)
		return IS_IPV4 | (ip[9] == IPPROTO_UDP ? IS_UDP : 0);
	return type == ETH_P_IPV6 ? IS_IPV6 | (ip[6] == IPPROTO_UDP ? IS_UDP : 0) : 0;
}

static struct mlx5_cqe64 fill_buffer(struct wq *rq, const struct frame *frame)
{
	struct device *device = rq->object.device;
	const struct mlx5_wqe_data_seg *segment =
	        (const struct mlx5_wqe_data_seg *)rq->ring.entries + (rq->consumed & (rq->ring.size - 1));
	uint16_t tag[] = {htobe16(ETH_P_8021Q), htobe16(frame->tag)};
	bool strips = frame->is_tagged && rq->strips_vlan;
	uint32_t tag_bytes = frame->is_tagged && !strips ? VLAN_TAG_BYTES : 0;
	uint8_t *buffer = region_resolve(device, segment);

	if (!buffer) {
		rq->state = QUEUE_ERROR;
		return cq_error(rq, MLX5_CQE_RESP_ERR, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
	}
	if (frame->length + tag_bytes > be32toh(segment->byte_count) || take_one(&REG(device, fail_receives)))
		return cq_error(rq, MLX5_CQE_RESP_ERR, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR);
	memcpy(buffer, frame->data, ADDRESS_BYTES);
	memcpy(buffer + ADDRESS_BYTES, tag, tag_bytes);
	memcpy(buffer + ADDRESS_BYTES + tag_bytes, frame->data + ADDRESS_BYTES, frame->length - ADDRESS_BYTES);
	REG(device, rx_frames)++;
	REG(device, rx_tagged) += frame->is_tagged;
	if (REG_rx_queue0 + rq->ordinal < REGISTER_COUNT)
		device->registers[REG_rx_queue0 + rq->ordinal].value++;
	return (struct mlx5_cqe64){
	        .hds_ip_ext = MLX5_CQE_L2_OK | MLX5_CQE_L3_OK | MLX5_CQE_L4_OK,
	        .l4_hdr_type_etc = header_flags(frame) | (strips ? VLAN_STRIPPED : 0),
	        .vlan_info = strips ? tag[1] : 0,
	        .byte_cnt = htobe32(frame->length + tag_bytes),
	        .wqe_counter = htobe16(rq->consumed),
	        .op_own = MLX5_CQE_RESP_SEND << 4,
	};
}

static void deliver(struct device *device, const struct frame *frame, struct batch *batch)
{
	struct wq *rq = steer(device, frame);

	if (!rq) {
		REG(device, rx_unmatched)++;
		return;
	}
	if (!REG(device, hold_refills))
		rq->posted = (uint16_t)be32toh(rq->ring.doorbell_record[MLX5_RCV_DBR]);
	if (rq->state != QUEUE_READY || rq->consumed == rq->posted) {
		REG(device, rx_out_of_buffer)++;
		return;
	}
	if (rq != batch->rq)
		report(batch);
	batch->rq = rq;
	batch->cqes[batch->count++] = fill_buffer(rq, frame);
	rq->consumed++;
}

unsigned receive_burst(struct device *device, struct port *port)
{
	struct batch batch = {0};
	struct frame frame;
	unsigned count = 0;

	for (; count < BURST && port_peek(port, &frame); count++) {
		if (frame.data)
			deliver(device, &frame, &batch);
		else
			REG(device, rx_oversize)++;
		port_release(port);
	}
	report(&batch);
	return count;
}
