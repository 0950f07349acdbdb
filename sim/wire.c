/** @file What happens to a frame between two nodes: faults, cables and the switch. */
#include "model.h"

#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#define ETHERNET_HEADER 14
#define ETHERNET_MINIMUM 60
#define FCS_PREAMBLE_AND_GAP 24
#define UDP_HEADER 8
#define BTH_LENGTH 12
#define ICRC_LENGTH 4
#define ECN_CE 3
/** A larger switch sends a neighbour request only to its target, or start-up would be cubic in the nodes. */
#define FLOOD_NODES_MAX 16

static uint32_t big_endian(const uint8_t *bytes, unsigned count)
{
	uint32_t value = 0;

	while (count--)
		value = value << 8 | *bytes++;
	return value;
}

static unsigned network_offset(const uint8_t *data)
{
	return big_endian(data + 12, 2) == 0x8100 ? ETHERNET_HEADER + 4 : ETHERNET_HEADER;
}

static struct sim_frame dissect(uint8_t *data, uint16_t length)
{
	struct sim_frame frame = {.data = data, .length = length};

	if (length < ETHERNET_HEADER + 4 + 20)
		return frame;

	unsigned offset = network_offset(data);
	uint32_t type = big_endian(data + offset - 2, 2);

	if (type != 0x0800 && type != 0x86dd)
		return frame;
	frame.ip = data + offset;
	offset += (type == 0x0800 ? 20 : 40) + UDP_HEADER;
	if (frame.ip[type == 0x0800 ? 9 : 6] != IPPROTO_UDP || length < offset + BTH_LENGTH)
		return frame;
	frame.bth = data + offset;
	frame.opcode = frame.bth[0];
	frame.dest_qp = big_endian(frame.bth + 5, 3);
	frame.psn = big_endian(frame.bth + 9, 3);
	return frame;
}

static bool chance(struct sim *sim, double probability)
{
	return probability > 0 && (double)(sim_random(sim) >> 11) * 0x1p-53 < probability;
}

static struct packet *new_packet(struct port *port, const void *data, uint16_t length)
{
	struct packet *packet = sim_reallocate(NULL, sizeof(*packet) + length);

	packet->event = (struct event){0};
	packet->port = port;
	packet->length = length;
	memcpy(packet->data, data, length);
	return packet;
}

static void schedule(struct packet *packet, enum event_kind kind, uint64_t at_ns)
{
	packet->event.kind = kind;
	agenda_schedule(&packet->port->node->sim->agenda, &packet->event, at_ns);
}

/** Queue a frame on one direction of a cable. @return When its last bit reaches the other end. */
static uint64_t occupy(const struct port *port, uint64_t *free_ps, unsigned length)
{
	uint64_t now_ps = port->node->sim->now_ns * SIM_PS_PER_NS;
	uint64_t bits = UINT64_C(8) * ((length < ETHERNET_MINIMUM ? ETHERNET_MINIMUM : length) + FCS_PREAMBLE_AND_GAP);

	if (*free_ps < now_ps)
		*free_ps = now_ps;
	*free_ps += bits * SIM_S * SIM_PS_PER_NS / port->options.bits_per_second;
	return *free_ps / SIM_PS_PER_NS + port->options.delay_ns;
}

static bool carries(const struct port *port, const uint8_t *data, unsigned length)
{
	return port->up && !port->node->isolated && !port->node->stopped && length >= ETHERNET_HEADER + 4 &&
	       length - network_offset(data) <= port->options.black_hole_mtu;
}

static bool survives_script(struct sim_node *node, struct sim_frame *frame)
{
	struct sim *sim = node->sim;
	bool masked = frame->bth && (node->drop_mask & 1);

	if (frame->bth)
		node->drop_mask >>= 1;
	return (!sim->filter || sim->filter(sim->filter_context, frame)) && !masked;
}

static bool survives_chance(struct sim *sim, struct sim_frame *frame)
{
	const struct sim_faults *faults = &sim->options.faults;

	if (chance(sim, faults->loss))
		return false;
	if (chance(sim, faults->duplication))
		frame->extra_copies++;
	if (chance(sim, faults->reordering))
		frame->extra_delay_ns += 1 + sim_random(sim) % (faults->reorder_ns ? faults->reorder_ns : 10 * SIM_US);
	if (frame->bth && frame->bth < frame->data + frame->length && chance(sim, faults->corruption)) {
		uint64_t bit = sim_random(sim) % (8 * (uint64_t)(frame->data + frame->length - frame->ip));

		frame->ip[bit / 8] ^= 1 << bit % 8;
	}
	return true;
}

/** Put the frame in sim->scratch on the cable. */
static void depart(struct port *port, uint16_t length)
{
	struct sim *sim = port->node->sim;
	struct sim_frame frame = dissect(sim->scratch, length);
	uint64_t at_ns = occupy(port, &port->uplink_free_ps, length);

	frame.from = port->node;
	frame.link = port->link;
	port->stats.tx_frames++;
	port->stats.tx_bytes += length;
	if (!survives_script(port->node, &frame) || !carries(port, frame.data, frame.length) ||
	    (!port->far_end && !survives_chance(sim, &frame))) {
		port->stats.lost++;
		return;
	}
	for (unsigned copy = 0; copy <= frame.extra_copies; copy++)
		schedule(new_packet(port->far_end ? port->far_end : port, frame.data, frame.length),
		         port->far_end ? EVENT_AT_NODE : EVENT_AT_SWITCH, at_ns + frame.extra_delay_ns);
}

void wire_send(struct port *port, const struct til_frame *frame)
{
	uint8_t *end = frame->data + frame->length;
	uint16_t length = frame->length;

	if (!port->options.ring_delay_ns) {
		depart(port, length);
		return;
	}
	if (frame->external_length) {
		memmove(end + frame->external_length, end, ICRC_LENGTH);
		memcpy(end, frame->external, frame->external_length);
		length += frame->external_length + ICRC_LENGTH;
	}

	struct packet *packet = new_packet(port, frame->data, length);

	packet->external = frame->external;
	packet->external_length = frame->external_length;
	schedule(packet, EVENT_OUT_OF_RING, port->node->sim->now_ns + port->options.ring_delay_ns);
}

void wire_leave_ring(struct packet *packet)
{
	struct port *port = packet->port;

	/* Its payload may have been freed. */
	if (port->node->stopped) {
		free(packet);
		return;
	}

	uint8_t *data = memcpy(port->node->sim->scratch, packet->data, packet->length);
	uint8_t *payload = data + packet->length - ICRC_LENGTH - packet->external_length;

	if (packet->external_length && memcmp(payload, packet->external, packet->external_length) != 0) {
		memcpy(payload, packet->external, packet->external_length);
		port->stats.changed_in_ring++;
	}
	depart(port, packet->length);
	free(packet);
}

/** Unless the sender allows no marks. */
static void mark_congestion(struct packet *packet)
{
	uint8_t *ip = dissect(packet->data, packet->length).ip;
	unsigned shift = ip && ip[0] >> 4 == 6 ? 4 : 0;

	if (!ip || !(ip[1] >> shift & ECN_CE))
		return;

	uint32_t before = big_endian(ip, 2);

	ip[1] |= ECN_CE << shift;
	if (!shift) {
		/* RFC 1624 */
		uint32_t sum = (big_endian(ip + 10, 2) ^ 0xffff) + (before ^ 0xffff) + big_endian(ip, 2);

		sum = (sum & 0xffff) + (sum >> 16);
		sum = ~(sum + (sum >> 16));
		ip[10] = sum >> 8;
		ip[11] = sum;
	}
}

static bool deserves_mark(const struct port *port, uint64_t queued)
{
	uint64_t low = port->options.ecn_min_bytes, high = port->options.ecn_max_bytes;

	return queued > low &&
	       (queued >= high || chance(port->node->sim, (double)(queued - low) / (double)(high - low)));
}

static void enqueue(struct port *port, struct packet *packet)
{
	uint64_t now_ps = port->node->sim->now_ns * SIM_PS_PER_NS;
	uint64_t backlog_ps = port->downlink_free_ps > now_ps ? port->downlink_free_ps - now_ps : 0;
	uint64_t queued = (uint64_t)((double)backlog_ps * (double)port->options.bits_per_second / 8e12);

	if (queued + packet->length > port->options.buffer_bytes) {
		port->stats.tail_drops++;
		free(packet);
		return;
	}
	if (queued > port->stats.longest_queue_bytes)
		port->stats.longest_queue_bytes = queued;
	if (deserves_mark(port, queued))
		mark_congestion(packet);
	packet->port = port;
	schedule(packet, EVENT_AT_NODE, occupy(port, &port->downlink_free_ps, packet->length));
}

/** The first port that is up and has this address: a bond has several. */
static struct port *port_with_mac(const struct sim *sim, const uint8_t *mac)
{
	uint32_t index = big_endian(mac + 3, 3);

	for (unsigned link = 0; index < sim->node_count && link < sim->nodes[index]->port_count; link++) {
		struct port *port = sim->nodes[index]->ports[link];

		if (port->up && !port->far_end && memcmp(port->link_options.mac, mac, 6) == 0)
			return port;
	}
	return NULL;
}

static bool is_cut(const struct sim_node *from, const struct sim_node *to)
{
	return to->index < 64 && from->cut_mask >> to->index & 1;
}

static void copy_to_node(struct sim_node *node, const struct packet *packet)
{
	for (unsigned link = 0; node != packet->port->node && link < node->port_count; link++) {
		struct port *port = node->ports[link];

		if (port == port_with_mac(node->sim, port->link_options.mac) && !is_cut(packet->port->node, node))
			enqueue(port, new_packet(port, packet->data, packet->length));
	}
}

/** The last three bytes of the address that an ARP request or a neighbour solicitation asks for. */
static uint32_t solicited_host(const struct packet *packet)
{
	unsigned arp_target_end = network_offset(packet->data) + 28;

	if (packet->data[0] == 0x33)
		return big_endian(packet->data + 3, 3);
	return packet->length >= arp_target_end ? big_endian(packet->data + arp_target_end - 3, 3) : 0;
}

static void flood(struct sim *sim, const struct packet *packet)
{
	uint32_t host = solicited_host(packet);

	if (sim->node_count <= FLOOD_NODES_MAX) {
		for (size_t i = 0; i < sim->node_count; i++)
			copy_to_node(sim->nodes[i], packet);
	} else if (host >= 1 && host <= sim->node_count) {
		copy_to_node(sim->nodes[host - 1], packet);
	}
}

void wire_reach_switch(struct packet *packet)
{
	struct sim *sim = packet->port->node->sim;
	struct port *port = port_with_mac(sim, packet->data);

	if (port && !is_cut(packet->port->node, port->node)) {
		enqueue(port, packet);
		return;
	}
	if (packet->data[0] & 1)
		flood(sim, packet);
	free(packet);
}

static void deliver(struct packet *packet)
{
	struct port *port = packet->port;

	port->stats.rx_frames++;
	port->stats.rx_bytes += packet->length;
	STAILQ_INSERT_TAIL(&port->node->inbox, packet, next);
	sim_wake(port->node);
}

void wire_reach_node(struct packet *packet)
{
	if (carries(packet->port, packet->data, packet->length))
		deliver(packet);
	else
		free(packet);
}

void sim_isolate(struct sim_node *node, bool isolated)
{
	node->isolated = isolated;
}

void sim_cut(struct sim_node *from, const struct sim_node *to, bool cut)
{
	if (to->index >= 64)
		sim_die("a cut cannot lead to node %u", to->index);
	from->cut_mask = (from->cut_mask & ~(UINT64_C(1) << to->index)) | (uint64_t)cut << to->index;
}

bool sim_reaches(const struct sim_node *from, const struct sim_node *to)
{
	return from == to || (!from->isolated && !to->isolated && !is_cut(from, to));
}

void sim_drop(struct sim_node *from, uint64_t mask)
{
	from->drop_mask = mask;
}

void sim_set_faults(struct sim *sim, const struct sim_faults *faults)
{
	sim->options.faults = *faults;
}

void sim_set_filter(struct sim *sim, sim_filter_fn *filter, void *context)
{
	sim->filter = filter;
	sim->filter_context = context;
}
