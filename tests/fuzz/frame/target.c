#include "target.h"

#include <stdio.h>
#include <tillite/neighbour.h>

enum {
	FILLER = 0x5a,
	VLAN = 5,
	PEER_QP_NUM = 0x4240
};

static const uint8_t peer_mac[6] = {2, 0, 0, 0, 0, 2};

static void check(bool condition, const char *what)
{
	if (condition)
		return;
	fprintf(stderr, "it is not true that %s (%s)\n", what, til_last_error());
	abort();
}

static void read_all(const struct til_payload *payload)
{
	volatile uint32_t sum = til_crc32(0, payload->data, payload->length);

	(void)sum;
}

static void on_write(void *context, const struct til_payload *payload)
{
	struct target *target = context;

	check(payload->address <= REGION_SIZE && payload->length <= REGION_SIZE - payload->address,
	      "a sink's payload lies within its region");
	check(payload->flags & TIL_PAYLOAD_FIRST || payload->address == target->next_sink_address,
	      "a sink gets a message in order");
	target->next_sink_address = payload->address + payload->length;
	read_all(payload);
}

/* A sink may stop its queue pair, or answer. */
static void on_send(void *context, const struct til_payload *payload)
{
	(void)context;
	read_all(payload);
	if (payload->length == 13)
		til_qp_abort(payload->qp, "the sink said so");
	else if (payload->length == 14)
		til_qp_post_send(payload->qp, &(struct til_send_wr){.opcode = TIL_WR_SEND}, 1);
}

static void on_bystander_send(void *context, const struct til_payload *payload)
{
	(void)payload;
	((struct target *)context)->bystander_messages++;
}

static void on_event(void *context, const struct til_event *event)
{
	(void)context;
	check(strlen(event->diagnosis) < TIL_ERROR_MAX, "a diagnosis fits an error message");
}

static struct til_address address_of(unsigned setup, uint8_t host)
{
	if (setup & IPV6)
		return (struct til_address){{0xfd, [15] = host}, TIL_ROCE_UDP_PORT};
	return (struct til_address){{[10] = 0xff, 0xff, 10, 0, 0, host}, TIL_ROCE_UDP_PORT};
}

static void connect_to(struct target *target, struct til_qp *qp, const struct til_address *peer)
{
	struct til_qp_attributes attributes = {
	        .size = sizeof(attributes),
	        .peer = *peer,
	        .dest_qp_num = PEER_QP_NUM,
	        .rq_psn = target->setup & NEAR_WRAP ? TIL_24_BITS - 2 : 0,
	        .sq_psn = target->setup & NEAR_WRAP ? TIL_24_BITS - 2 : 0,
	        .path_mtu = TIL_MIN_PATH_MTU,
	        .extensions = target->setup & SELECTIVE ? TIL_EXTENSION_SELECTIVE_REPEAT : 0,
	        .access = TIL_ACCESS_REMOTE_WRITE | TIL_ACCESS_REMOTE_READ | TIL_ACCESS_REMOTE_ATOMIC,
	        .max_dest_rd_atomic = target->setup & FEW_READS ? 2 : TIL_MAX_RD_ATOMIC,
	        .max_rd_atomic = target->setup & FEW_READS ? 2 : TIL_MAX_RD_ATOMIC,
	        .min_rnr_timer = 1,
	        .timeout = 6,
	        .retry_cnt = 5,
	        .rnr_retry = 3,
	};

	check(!til_qp_modify(qp, TIL_QP_RTS, &attributes), "a queue pair connects");
	til_stack_set_neighbour(target->stack, 0, peer->ip, peer_mac);
}

void target_reconnect(struct target *target)
{
	til_qp_modify(target->qp, TIL_QP_RESET, NULL);
	til_qp_modify(target->qp, TIL_QP_INIT, NULL);
	connect_to(target, target->qp, &target->peer);
}

static void add_region(struct target *target, struct til_pd *pd, enum region region, unsigned access)
{
	target->memory[region] = malloc(REGION_SIZE);
	memset(target->memory[region], FILLER, REGION_SIZE);
	check(!til_mr_register(pd, target->memory[region], REGION_SIZE, access, &target->regions[region]),
	      "memory registers");
}

#define EVERY_ACCESS                                                                                                   \
	(TIL_ACCESS_LOCAL_WRITE | TIL_ACCESS_REMOTE_WRITE | TIL_ACCESS_REMOTE_READ | TIL_ACCESS_REMOTE_ATOMIC)

void target_replace_open_region(struct target *target)
{
	til_mr_deregister(target->regions[OPEN]);
	free(target->memory[OPEN]);
	add_region(target, target->pd, OPEN, EVERY_ACCESS);
}

static struct til_qp *add_qp(struct til_pd *pd, struct til_qp_options options)
{
	struct til_qp *qp;

	options.size = sizeof(options);
	options.recv_cq = options.send_cq;
	options.send_depth = options.recv_depth = 24;
	options.event_handler = on_event;
	check(!til_qp_create(pd, &options, &qp), "a queue pair is made");
	return qp;
}

static void add_bystander(struct target *target)
{
	struct til_pd *pd;
	struct til_cq *cq = NULL;

	check(!til_pd_create(target->stack, &pd) && !til_cq_create(target->stack, 4, &cq), "the bystander is made");
	add_region(target, pd, FOREIGN, EVERY_ACCESS);
	target->bystander =
	        add_qp(pd, (struct til_qp_options){.send_cq = cq, .recv_sink = on_bystander_send, .context = target});
	connect_to(target, target->bystander, &target->other_peer);
}

static void add_victims(struct target *target)
{
	struct til_qp_options options = {.send_cq = target->cq, .qkey = QKEY};

	if (target->setup & WITH_RECEIVE_SINK)
		options.recv_sink = on_send;
	else if (target->setup & WITH_SRQ)
		check(!til_srq_create(target->pd, NULL, &target->srq), "a shared receive queue is made");
	options.srq = target->srq;
	target->qp = add_qp(target->pd, options);
	options.type = TIL_QP_UD;
	target->ud = add_qp(target->pd, options);
	connect_to(target, target->qp, &target->peer);
}

static void make_busy(struct target *target)
{
	for (enum til_wr_opcode opcode = 0; opcode <= TIL_WR_ATOMIC_FETCH_AND_ADD; opcode++) {
		struct til_sge sge = {target->memory[OPEN], opcode > TIL_WR_RDMA_READ ? 8 : 2 * TIL_MIN_PATH_MTU,
		                      target->regions[OPEN]->lkey};

		til_qp_post_send(target->qp, &(struct til_send_wr){0, &sge, 1, opcode, TIL_SEND_SIGNALED}, 1);
	}
	target_transmit(target, 16);
}

void target_open(struct target *target, unsigned setup)
{
	struct til_stack_options options = {sizeof(options), address_of(setup, 1), .seed = 1, .lcore_count = 2};

	*target = (struct target){
	        .setup = setup,
	        .now_ns = 1000000000,
	        .peer = address_of(setup, 2),
	        .other_peer = address_of(setup, 3),
	        .link = {sizeof(target->link),
	                 {2, 0, 0, 0, 0, 1},
	                 setup & TAGGED ? VLAN : 0,
	                 4200,
	                 setup & IPV6 ? 64 : 8,
	                 .bits_per_second = UINT64_C(100000000000)},
	};
	check(!til_stack_create(&options, &target->stack), "a stack is made");
	til_stack_advance(target->stack, target->now_ns);
	check(!til_stack_link_up(target->stack, 0, &target->link) && !til_pd_create(target->stack, &target->pd) &&
	              !til_cq_create(target->stack, 32, &target->cq) &&
	              !til_mr_register_sink(target->pd, REGION_SIZE, on_write, target, &target->regions[SINK]),
	      "the stack is set up");
	add_region(target, target->pd, OPEN, EVERY_ACCESS);
	add_region(target, target->pd, READ_ONLY, TIL_ACCESS_REMOTE_READ);
	add_victims(target);
	add_bystander(target);
	if (setup & BUSY)
		make_busy(target);
}

void target_flap(struct target *target)
{
	til_stack_link_down(target->stack, 0, "the fuzzer said so");
	check(!til_stack_link_up(target->stack, 0, &target->link), "the link comes back");
	til_stack_set_neighbour(target->stack, 0, target->peer.ip, peer_mac);
}

void target_headers(const struct target *target, const struct til_address *source, uint32_t qp_num, bool marked,
                    struct til_template *headers)
{
	til_template_init(headers,
	                  &(struct til_flow){peer_mac, target->link.mac, source, &target->stack->options.address,
	                                     qp_num, target->link.vlan, 0xc000, marked ? TIL_ECN_MARKED : 0});
}

void target_receive(struct target *target, const uint8_t *frame, size_t length)
{
	struct til_frame exact = {.data = malloc(length + !length), .length = (uint16_t)length};

	memcpy(exact.data, frame, length);
	til_stack_receive(target->stack, 0, &exact, 1, target->now_ns);
	free(exact.data);
}

static void check_frame(const struct target *target, const struct til_frame *frame)
{
	size_t ip_at = sizeof(struct til_ethernet) + (target->link.vlan ? sizeof(struct til_vlan) : 0);
	const uint8_t *ip = frame->data + ip_at;
	struct til_packet packet;

	if (frame->data[ip_at - 1] == (TIL_ETHERTYPE_ARP & 0xff))
		return;
	enum til_verdict verdict = (target->setup & IPV6 ? til_parse_ipv6 : til_parse_ipv4)(ip, frame->length - ip_at,
	                                                                                    &target->peer, &packet);

	check(verdict == TIL_PARSED || verdict == TIL_NOT_ROCE || verdict == TIL_WRONG_ADDRESS, "a sent frame parses");
	check(verdict != TIL_PARSED || til_icrc(ip, packet.icrc_at) == le32toh(til_load32(ip + packet.icrc_at)),
	      "a sent frame has the right ICRC");
}

void target_transmit(struct target *target, unsigned n)
{
	enum {
		BURST = 16
	};
	static uint8_t buffers[BURST][TIL_MAX_FRAME];
	struct til_frame frames[BURST];
	struct til_wc wc;

	for (unsigned i = 0; i < BURST; i++)
		frames[i] = (struct til_frame){.data = buffers[i]};
	n = til_stack_transmit(target->stack, 0, frames, (unsigned)til_min(n, BURST), target->now_ns);
	for (unsigned i = 0; i < n; i++)
		check_frame(target, &frames[i]);
	while (til_cq_poll(target->cq, &wc, 1) == 1)
		check(wc.qp_num != til_qp_num(target->bystander), "the bystander completes nothing");
}

static bool is_untouched(const uint8_t *memory)
{
	return memory[0] == FILLER && !memcmp(memory, memory + 1, REGION_SIZE - 1);
}

static void check_bystander(struct target *target)
{
	uint8_t bytes[TIL_MAX_FRAME];
	struct til_frame frame = {.data = bytes};
	struct til_template headers;
	uint32_t first_psn = target->setup & NEAR_WRAP ? TIL_24_BITS - 2 : 0;

	check(!target->bystander_messages, "the bystander got nothing from a stranger");
	target_headers(target, &target->other_peer, til_qp_num(target->bystander), false, &headers);
	til_frame_seal(&headers, &frame, til_frame_begin(&headers, &frame, TIL_OP_SEND_ONLY, 0, first_psn, 0));
	target_receive(target, bytes, frame.length);
	check(target->bystander_messages == 1, "the bystander still takes its peer's first packet");
}

void target_close(struct target *target)
{
	check_bystander(target);
	check(is_untouched(target->memory[READ_ONLY]), "the read-only region is unchanged");
	check(is_untouched(target->memory[FOREIGN]), "the bystander's region is unchanged");
	til_stack_destroy(target->stack);
	for (unsigned i = 0; i < REGION_COUNT; i++)
		free(target->memory[i]);
}
