/*
 * The input is a script: frames from a connected peer, mixed with what an application and the clock may do.
 * Frames get a right ICRC, and PSNs, keys and addresses near the right ones, so that they reach deep.
 */
#include "target.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct script {
	const uint8_t *at, *end;
};

static uint8_t byte(struct script *script)
{
	return script->at < script->end ? *script->at++ : 0;
}

/* Mostly near a multiple of the path MTU, and now and then anything. */
static uint32_t length(struct script *script)
{
	uint8_t code = byte(script);

	if (code < 0x20)
		return code;
	if (code < 0xf0)
		return (uint32_t)(code / 16 - 1) * TIL_MIN_PATH_MTU + (code % 16 < 8 ? 0 : code % 16 - 12u);
	return (UINT32_C(1) << (code - 0xf0 + 16)) - 1 + byte(script);
}

static struct til_reth remote_range(const struct target *target, struct script *script)
{
	const struct til_mr *mr = target->regions[byte(script) % REGION_COUNT];
	uint64_t address = (uintptr_t)mr->address + length(script) - byte(script) / 0xf0 * UINT64_C(8);

	return (struct til_reth){htobe64(address), htobe32(mr->rkey), htobe32(length(script))};
}

static void fill_extension(const struct target *target, struct script *script, uint8_t opcode, uint8_t *at)
{
	uint16_t traits = til_opcodes[opcode].traits;

	if (traits & TIL_IS_DATAGRAM) {
		til_store32(at, htobe32(byte(script) & 1 ? TIL_CM_QKEY : QKEY));
	} else if (traits & TIL_HAS_AETH) {
		static const uint8_t syndromes[] = {TIL_SYNDROME_TIMELY_ACK, TIL_SYNDROME_ACK, TIL_SYNDROME_SEQUENCE,
		                                    TIL_SYNDROME_RNR | 1};
		uint8_t code = byte(script);

		at[0] = code < 0xc0 ? syndromes[code % 4] : code % 0x40 + TIL_SYNDROME_SEQUENCE;
		at[3] = byte(script);
		at[7] = byte(script);
		at[8] = byte(script);
	} else if (traits & TIL_IS_FIRST && !(traits & TIL_IS_SEND)) {
		*(struct til_reth *)at = remote_range(target, script);
	}
}

static uint32_t psn_near(const struct target *target, struct script *script, uint8_t opcode)
{
	bool is_response = til_opcodes[opcode].traits & TIL_IS_RESPONSE;
	uint64_t psn = is_response ? target->qp->requester.unacked_psn : target->qp->responder.expected_psn;
	uint8_t code = byte(script);

	if (code >= 0xf0)
		psn += (uint64_t)code << 20;
	else if (code >= 0xe0)
		psn += TIL_SPAN - 8 + code % 16;
	else if (code >= 0x40)
		psn += code % 16 - UINT64_C(4);
	return (uint32_t)psn & TIL_24_BITS;
}

/* Change a few bytes, then make the checksums right again wherever the frame now says that they are. */
static void damage(struct script *script, const struct til_template *headers, struct til_frame *frame)
{
	uint8_t *ip = frame->data + headers->ip_at;
	struct til_ipv4 *ipv4 = (void *)ip;

	for (unsigned changes = byte(script) % 4; changes; changes--) {
		unsigned at = byte(script) % frame->length;

		frame->data[at] = byte(script);
	}
	size_t size = headers->ipv4 ? be16toh(ipv4->total_length)
	                            : sizeof(struct til_ipv6) + be16toh(((struct til_ipv6 *)ip)->payload_length);

	if (headers->ipv4) {
		ipv4->checksum = 0;
		ipv4->checksum = (uint16_t)~til_ipv4_sum(ip);
	}
	if (ip[0] >> 4 == (headers->ipv4 ? 4 : 6) && size % 4 == 0 && size + headers->ip_at <= frame->length &&
	    size + headers->ip_at >= headers->bth_at + sizeof(struct til_bth) + TIL_ICRC_SIZE)
		til_store32(ip + size - TIL_ICRC_SIZE, htole32(til_icrc(ip, size - TIL_ICRC_SIZE)));
	frame->length -= (uint16_t)til_min(byte(script) / 0x80 * (uint64_t)byte(script), frame->length);
}

static void send_packet(struct target *target, struct script *script, uint8_t how)
{
	static const uint8_t rare_opcodes[] = {TIL_OP_UD_SEND, TIL_OP_UD_SEND_IMM, TIL_OP_CNP, 0x24};
	const uint32_t others[] = {til_qp_num(target->ud), til_qp_num(target->bystander), TIL_CM_QPN, 0x1001};
	uint8_t bytes[TIL_MAX_FRAME + TIL_MAX_EXTENSION_SIZE] = {0}, code = byte(script);
	uint8_t opcode = code % 32 < 28 ? code % 32 : rare_opcodes[code % 4];
	struct til_frame frame = {.data = bytes};
	struct til_template headers;

	target_headers(target, &target->peer, code >= 0xc0 ? others[byte(script) % 4] : til_qp_num(target->qp), how & 1,
	               &headers);

	uint32_t psn = psn_near(target, script, opcode) | (how & 2 ? TIL_BTH_ACK_REQUEST : 0);
	uint32_t body_size = til_opcodes[opcode].extension_size + length(script) % (TIL_MAX_PATH_MTU + 1);
	uint8_t *body = til_frame_begin(&headers, &frame, opcode, 0, psn, body_size);

	memset(body, 0, TIL_MAX_EXTENSION_SIZE);
	fill_extension(target, script, opcode, body);
	if (opcode == TIL_OP_WRITE_ONLY && how & 8) /* As in a probe. */
		til_store64(body, htobe64(target->qp->responder.expected_psn + byte(script)));
	til_frame_seal(&headers, &frame, body + body_size);
	if (how & 4)
		damage(script, &headers, &frame);
	if (!memmem(bytes, frame.length, target->other_peer.ip + 12, 4)) /* That would be the bystander's own peer. */
		target_receive(target, bytes, frame.length);
}

static void send_raw(struct target *target, struct script *script)
{
	size_t size = til_min(byte(script), (uint64_t)(script->end - script->at));

	target_receive(target, script->at, size);
	script->at += size;
}

static struct til_sge local_range(const struct target *target, struct script *script)
{
	return (struct til_sge){target->memory[OPEN], length(script) % (REGION_SIZE + 1), target->regions[OPEN]->lkey};
}

static void post_request(struct target *target, struct script *script)
{
	uint8_t code = byte(script);
	struct til_sge sge = local_range(target, script);
	struct til_send_wr wr = {.sges = &sge, .sge_count = 1, .opcode = code % 8, .flags = code >> 4};

	til_qp_post_send(target->qp, &wr, 1);
}

static void post_receive(struct target *target, struct script *script)
{
	struct til_sge sge = local_range(target, script);
	struct til_recv_wr wr = {0, &sge, 1};

	if (target->srq)
		til_srq_post_recv(target->srq, &wr, 1);
	else
		til_qp_post_recv(byte(script) & 1 ? target->ud : target->qp, &wr, 1);
}

static void upset(struct target *target, uint8_t how)
{
	if (how == 0)
		target_replace_open_region(target);
	else if (how == 1)
		target_flap(target);
	else if (how == 2)
		target_reconnect(target);
}

static void step(struct target *target, struct script *script)
{
	uint8_t command = byte(script), how = command >> 4;

	switch (command % 16) {
	case 0:
		send_raw(target, script);
		break;
	case 1:
	case 2:
		post_request(target, script);
		break;
	case 3:
		post_receive(target, script);
		break;
	case 4:
		target->now_ns += UINT64_C(1) << (2 * how + 4);
		til_stack_advance(target->stack, target->now_ns);
		break;
	case 5:
	case 6:
		target_transmit(target, 1 + how);
		break;
	case 7:
		upset(target, how);
		break;
	default:
		send_packet(target, script, how);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct script script = {data, data + size};
	struct target target;

	til_log_set_level(TIL_LOG_ERROR);
	target_open(&target, byte(&script));
	while (script.at < script.end)
		step(&target, &script);
	target_transmit(&target, 16);
	target_close(&target);
	return 0;
}
