/* Send queues. A descriptor is a control segment, an Ethernet segment and data segments, in units of 16 bytes. */
#include "device.h"

#include <linux/if_ether.h>

enum {
	UNIT = 16,
	MAX_UNITS = 64,
	OPCODE_ENHANCED_MPSW = 0x29, /* Each data segment is a frame. */
	INLINE_HEADER_AT = UNIT + offsetof(struct mlx5_wqe_eth_seg, inline_hdr_start),
	VLAN_TAG_BYTES = 4
};

/* When a descriptor asks to be completed. The two higher values mean always. */
enum {
	ON_ANY_ERROR,
	ON_FIRST_ERROR
};

union descriptor {
	struct {
		struct mlx5_wqe_ctrl_seg control;
		struct mlx5_wqe_eth_seg ethernet;
	};
	uint8_t bytes[MAX_UNITS * UNIT];
};

struct outgoing {
	struct iovec parts[MAX_UNITS];
	unsigned count;
	size_t length;
	bool has_pointer; /* Some part lies outside the descriptor. */
};

static size_t whole_units(size_t bytes)
{
	return (bytes + UNIT - 1) / UNIT * UNIT;
}

static void add_part(struct outgoing *frame, void *bytes, size_t length)
{
	frame->parts[frame->count++] = (struct iovec){bytes, length};
	frame->length += length;
}

/* These three return 0, or the syndrome of an error completion. */
static uint8_t malformed(const struct wq *sq, const char *how)
{
	report_violation(sq->object.device, "send descriptor %u of queue %u %s", sq->consumed, sq->object.number, how);
	return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
}

static uint8_t transmit(const struct wq *sq, struct outgoing *frame)
{
	struct device *device = sq->object.device;
	/* A bond moves a queue to the other port while its own has no link. */
	unsigned port = device->ports[sq->port].has_carrier ? sq->port : (sq->port + 1) % device->port_count;

	if (frame->length < ETH_HLEN || frame->length > device->ports[port].mtu + ETH_HLEN + VLAN_TAG_BYTES)
		return malformed(sq, "has a frame that is too short, or longer than the MTU");
	REG(device, tx_frames)++;
	REG(device, tx_inline_frames) += !frame->has_pointer;
	REG(device, tx_gathered_frames) += frame->count >= 3;
	/* The kernel reads the parts, so unmapped memory loses the frame. A card would send its pinned pages. */
	if (port_send(&device->ports[port], frame->parts, frame->count))
		device->registers[REG_tx_port0 + port].value++;
	else
		REG(device, tx_lost)++;
	*frame = (struct outgoing){0};
	return 0;
}

static uint8_t execute(const struct wq *sq, union descriptor *wqe, size_t size)
{
	uint32_t head = be32toh(wqe->control.opmod_idx_opcode);
	uint8_t opcode = (uint8_t)head, syndrome = 0;
	size_t header_length = be16toh(wqe->ethernet.inline_hdr_sz), at = whole_units(INLINE_HEADER_AT + header_length);
	struct outgoing frame = {0};

	if ((uint16_t)(head >> 8) != sq->consumed || be32toh(wqe->control.qpn_ds) >> 8 != sq->object.number)
		return malformed(sq, "has the wrong index or queue number");
	if (opcode == MLX5_OPCODE_NOP)
		return 0;
	if ((opcode != MLX5_OPCODE_SEND && opcode != OPCODE_ENHANCED_MPSW) || wqe->ethernet.cs_flags || at > size)
		return malformed(sq, "has an opcode or an offload that is not modelled");
	if (header_length)
		add_part(&frame, wqe->bytes + INLINE_HEADER_AT, header_length);
	while (at < size && !syndrome) {
		const struct mlx5_wqe_data_seg *segment = (const struct mlx5_wqe_data_seg *)(wqe->bytes + at);
		uint32_t count = be32toh(segment->byte_count), length = count & ~MLX5_INLINE_SEG;
		void *bytes = wqe->bytes + at + sizeof(count);

		at += count & MLX5_INLINE_SEG ? whole_units(sizeof(count) + length) : UNIT;
		if (at > size)
			return malformed(sq, "has inline data beyond its end");
		if (!(count & MLX5_INLINE_SEG)) {
			if (!(bytes = region_resolve(sq->object.device, segment)))
				return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
			frame.has_pointer = true;
		}
		add_part(&frame, bytes, length);
		if (opcode == OPCODE_ENHANCED_MPSW)
			syndrome = transmit(sq, &frame);
	}
	return opcode == MLX5_OPCODE_SEND ? transmit(sq, &frame) : syndrome;
}

/* Copy the next descriptor, which may wrap round the ring. @return Its size in bytes. */
static size_t fetch(const struct wq *sq, union descriptor *wqe)
{
	size_t size = UNIT;

	for (size_t block = 0; block * MLX5_SEND_WQE_BB < size; block++) {
		memcpy(wqe->bytes + block * MLX5_SEND_WQE_BB,
		       sq->ring.entries + ((sq->consumed + block) & (sq->ring.size - 1)) * MLX5_SEND_WQE_BB,
		       MLX5_SEND_WQE_BB);
		size = be32toh(wqe->control.qpn_ds) % MAX_UNITS * UNIT;
	}
	return size ? size : UNIT;
}

static void process_next(struct wq *sq)
{
	struct device *device = sq->object.device;
	union descriptor wqe;
	size_t size = fetch(sq, &wqe);
	unsigned mode = wqe.control.fm_ce_se >> 2 & 3;
	bool is_flushed = sq->state == QUEUE_ERROR;
	uint8_t syndrome = is_flushed                           ? MLX5_CQE_SYNDROME_WR_FLUSH_ERR
	                   : take_one(&REG(device, fail_sends)) ? MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR
	                                                        : execute(sq, &wqe, size);

	if (mode > ON_FIRST_ERROR || (syndrome && (mode == ON_ANY_ERROR || !is_flushed))) {
		struct mlx5_cqe64 cqe = {.wqe_counter = htobe16(sq->consumed), .op_own = MLX5_CQE_REQ << 4};

		if (syndrome)
			cqe = cq_error(sq, MLX5_CQE_REQ_ERR, syndrome);
		cq_complete(object_find(device, OBJECT_CQ, sq->object.target), &cqe, 1);
	}
	if (syndrome)
		sq->state = QUEUE_ERROR;
	sq->consumed += (size + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB;
}

unsigned send_burst(struct wq *sq)
{
	unsigned count = 0;

	sq->posted = (uint16_t)be32toh(sq->ring.doorbell_record[MLX5_SND_DBR]);
	for (; sq->state != QUEUE_RESET && sq->consumed != sq->posted && count < BURST; count++)
		process_next(sq);
	return count;
}
