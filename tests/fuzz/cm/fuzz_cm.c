/*
 * Two stacks connect and disconnect as the input says, and the input loses, repeats and changes their frames, whose
 * checksums are then repaired. So every state is reached, and then sees wrong messages. A third stack holds a
 * connection that nothing may disturb, and in the end every id and timer must be gone.
 */
#include "cm/cm.h"

#include <stdio.h>
#include <stdlib.h>
#include <tillite/crc.h>
#include <tillite/path.h>

#define CHECK(condition)                                                                                               \
	do {                                                                                                           \
		if (!(condition)) {                                                                                    \
			fprintf(stderr, "%s:%d: %s (%s)\n", __FILE__, __LINE__, #condition, til_last_error());         \
			abort();                                                                                       \
		}                                                                                                      \
	} while (0)

enum {
	SERVER,
	CLIENT,
	BYSTANDER,
	NODES,
	SLOTS = 4,
	HELD = 8,
	SERVICE = 1,
	QUIET_SERVICE = 0x5aa5,
	ETHERNET = 14
};

struct slot {
	struct node *node;
	struct til_cm_id *id;
	struct til_qp *qp;
	bool established, ended;
};

struct node {
	struct til_stack *stack;
	struct til_pd *pd;
	struct til_cq *cq;
	struct slot slots[SLOTS + 1]; /* The last is the bystander's connection. */
	unsigned idle_ids;
};

struct held_frame {
	unsigned from;
	uint16_t length;
	uint8_t data[TIL_MAX_FRAME];
};

static struct node nodes[NODES];
static struct held_frame held[HELD];
static struct til_path_check *path_check;
static const uint8_t *input, *input_end;
static uint64_t now_ns;
static bool ipv6;

static unsigned draw(void)
{
	return input < input_end ? *input++ : 0;
}

static void discard(void *context, const struct til_payload *payload)
{
	(void)context;
	(void)payload;
}

static void release(struct slot *slot)
{
	til_cm_destroy(slot->id);
	if (slot->qp)
		til_qp_destroy(slot->qp);
	*slot = (struct slot){.node = slot->node};
}

static struct til_cm_options prepare(struct slot *slot)
{
	struct til_qp_options queues = {
	        .size = sizeof(queues), .send_cq = slot->node->cq, .recv_sink = discard, .send_depth = 4};
	unsigned choice = draw();

	if (!slot->qp)
		CHECK(til_qp_create(slot->node->pd, &queues, &slot->qp) == 0);
	return (struct til_cm_options){
	        .size = sizeof(struct til_cm_options),
	        .path_mtu = cm_mtu_of_code(choice % 8),
	        .timeout_ns = (choice >> 3 & 3) * 10 * NET_MS,
	        .initiator_depth = (uint8_t)(choice >> 5),
	};
}

static void act_on(struct slot *slot, unsigned action)
{
	struct til_cm_options options;

	if (!slot->id)
		return;
	switch (action % 8) {
	case 1:
		options = prepare(slot);
		til_cm_accept(slot->id, slot->qp, &options);
		break;
	case 2:
		til_cm_reject(slot->id, "no", 2);
		break;
	case 3:
		til_cm_disconnect(slot->id);
		break;
	case 4:
		release(slot);
		break;
	case 5:
		if (slot->qp)
			til_qp_post_send(slot->qp, &(struct til_send_wr){.opcode = TIL_WR_SEND}, 1);
		break;
	case 6:
		if (slot->qp)
			til_qp_abort(slot->qp, "aborted");
		break;
	default:
		break;
	}
}

static void on_event(void *context, const struct til_cm_event *event)
{
	struct slot *slot = context;

	CHECK(event->id == slot->id && !slot->ended);
	CHECK(event->type != TIL_CM_ESTABLISHED || !slot->established);
	slot->established |= event->type == TIL_CM_ESTABLISHED;
	slot->ended = event->type != TIL_CM_ESTABLISHED;
	CHECK(!slot->ended || strlen(event->diagnosis) < TIL_ERROR_MAX);
	if (slot != &slot->node->slots[SLOTS])
		act_on(slot, draw());
}

static void on_request(void *context, const struct til_cm_event *event)
{
	struct slot *slot = context, *end = &slot->node->slots[SLOTS];

	while (slot < end && slot->id)
		slot++;
	if (slot->id || (slot == end && slot != context)) {
		til_cm_destroy(event->id);
		return;
	}
	slot->id = event->id;
	til_cm_set_handler(event->id, on_event, slot);
	act_on(slot, draw() + 1);
}

static void connect_slot(struct slot *slot, unsigned to, uint16_t service)
{
	if (slot->id)
		release(slot);

	struct til_cm_options options = prepare(slot);

	if (til_cm_connect(slot->qp, &nodes[to].stack->options.address, service, &options, on_event, slot, &slot->id))
		release(slot);
}

static void deliver(const struct held_frame *frame)
{
	for (unsigned to = 0; to < NODES; to++) {
		struct til_frame copy = {.data = malloc(frame->length + 1u), .length = frame->length};

		memcpy(copy.data, frame->data, frame->length);
		if (to != frame->from && (copy.length < 6 || copy.data[0] & 1 || copy.data[5] == to))
			til_stack_receive(nodes[to].stack, 0, &copy, 1, now_ns);
		free(copy.data);
	}
}

static bool take_frame(unsigned from, struct held_frame *into)
{
	struct til_frame frame = {.data = into->data};

	if (!til_stack_transmit(nodes[from].stack, 0, &frame, 1, now_ns))
		return false;
	into->from = from;
	into->length = frame.length;
	return true;
}

static void exchange_all(void)
{
	struct held_frame frame;

	for (unsigned round = 0; round < 8; round++)
		for (unsigned from = 0; from < NODES; from++)
			while (take_frame(from, &frame))
				deliver(&frame);
}

static void repair_icmp(uint8_t *ip, size_t header, size_t length)
{
	uint32_t sum = ipv6 ? (uint32_t)(length - header) + NET_ICMPV6 : 0;

	ip[header + 2] = ip[header + 3] = 0;
	for (size_t i = ipv6 ? offsetof(struct til_ipv6, source) : header; i < length; i++)
		sum += i % 2 ? ip[i] : (uint32_t)ip[i] << 8;
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	ip[header + 2] = (uint8_t)(~sum >> 8);
	ip[header + 3] = (uint8_t)~sum;
}

/* The IP header stays, so the sender cannot pose as the bystander; in ARP and ICMP it can, and that must heal. */
static void mutate(struct held_frame *frame)
{
	size_t header = ipv6 ? sizeof(struct til_ipv6) : sizeof(struct til_ipv4);
	bool is_arp = frame->data[13] == (TIL_ETHERTYPE_ARP & 0xff);
	size_t first = ETHERNET + (is_arp ? 0 : header), at = draw() << 8;
	uint8_t *ip = frame->data + ETHERNET;

	if (frame->length < first + 8 || frame->from == BYSTANDER || frame->data[5] == BYSTANDER)
		return;
	at = first + (at | draw()) % (frame->length - first);
	for (unsigned count = draw() % 8 + 1; count-- && at < frame->length;)
		frame->data[at++] = (uint8_t)draw();
	if (is_arp)
		return;
	if (ip[ipv6 ? offsetof(struct til_ipv6, protocol) : offsetof(struct til_ipv4, protocol)] == TIL_IP_PROTOCOL_UDP)
		til_icrc_seal(ip, frame->length - ETHERNET - TIL_ICRC_SIZE, NULL, 0);
	else
		repair_icmp(ip, header, frame->length - ETHERNET);
}

static void pass_time(uint64_t duration_ns)
{
	now_ns += duration_ns;
	for (unsigned i = 0; i < NODES; i++)
		til_stack_advance(nodes[i].stack, now_ns);
}

static void step(void)
{
	unsigned command = draw(), side = command >> 3 & 1, which = command >> 4;
	struct slot *slot = &nodes[side].slots[which % SLOTS];
	struct held_frame *frame = &held[which % HELD];

	switch (command % 8) {
	case 0:
		exchange_all();
		break;
	case 1:
		connect_slot(slot, !side, which < 12 ? SERVICE : (uint16_t)draw());
		break;
	case 2:
		act_on(slot, draw());
		break;
	case 3:
		take_frame(side, frame);
		break;
	case 4:
		mutate(frame);
		/* fall through */
	case 5:
		deliver(frame);
		break;
	case 6:
		for (unsigned count = side ? 20 : 1; count--;)
			pass_time(NET_MS << which % 10);
		break;
	default:
		til_path_check_destroy(path_check);
		CHECK(til_path_check_start(nodes[side].stack, &nodes[!side].stack->options.address, 8 * NET_MS,
		                           &path_check) == 0);
	}
}

static void start_node(unsigned index, bool plain, uint32_t mtu)
{
	struct node *node = &nodes[index];
	struct til_stack_options options = {.size = sizeof(options), .seed = index + 1, .plain_rc = plain};
	struct til_link_options link = {
	        .size = sizeof(link), .mac = {2, [5] = (uint8_t)index}, .mtu = mtu, .prefix_length = 24};
	struct til_cm_id *listener;

	*node = (struct node){0};
	for (unsigned i = 0; i <= SLOTS; i++)
		node->slots[i].node = node;
	til_address_parse(ipv6 ? "fd00::" : "10.0.0.0", &options.address);
	options.address.ip[15] = (uint8_t)(index + 1);
	CHECK(til_stack_create(&options, &node->stack) == 0 && til_stack_link_up(node->stack, 0, &link) == 0);
	CHECK(til_pd_create(node->stack, &node->pd) == 0 && til_cq_create(node->stack, 256, &node->cq) == 0);
	CHECK(til_cm_listen(node->stack, SERVICE, on_request, node->slots, &listener) == 0);
	CHECK(til_cm_listen(node->stack, QUIET_SERVICE, on_request, &node->slots[SLOTS], &listener) == 0);
	node->idle_ids = node->stack->cm->id_count;
}

/* A changed message may draw an answer that makes a new id, so this takes several rounds. */
static void wind_down(void)
{
	til_path_check_destroy(path_check);
	path_check = NULL;
	for (unsigned round = 0; round < 80; round++) {
		for (unsigned i = 0; i < NODES * (SLOTS + 1); i++)
			release(&nodes[i % NODES].slots[i / NODES]);
		if (round < 2)
			exchange_all();
		pass_time(NET_S);
	}
	for (unsigned i = 0; i < NODES; i++) {
		CHECK(nodes[i].stack->cm->id_count == nodes[i].idle_ids && nodes[i].stack->qps.count == 0);
		CHECK(til_stack_next_deadline(nodes[i].stack) == TIL_NEVER);
		til_stack_destroy(nodes[i].stack);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	unsigned setting = size ? data[0] : 0;

	til_log_set_level(TIL_LOG_ERROR);
	input = input_end = data + size;
	ipv6 = setting & 1;
	for (unsigned i = 0; i < HELD; i++)
		held[i].length = 0;
	for (unsigned i = 0; i < NODES; i++)
		start_node(i, setting >> (1 + i) & 1, setting >> (4 + i) & 1 ? 1500 : 4200);
	now_ns = 0;
	pass_time(NET_S);

	struct slot *quiet = &nodes[SERVER].slots[SLOTS];

	connect_slot(&nodes[BYSTANDER].slots[SLOTS], SERVER, QUIET_SERVICE);
	exchange_all();
	CHECK(quiet->established);
	for (input = data + (size > 0); input < input_end;)
		step();
	CHECK(!quiet->ended && til_qp_state(quiet->qp) == TIL_QP_RTS);
	wind_down();
	return 0;
}
