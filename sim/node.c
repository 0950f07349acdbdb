/** @file A node: its stacks, its ports, and the poll loop that an engine would run. */
#include "model.h"

#include <stdlib.h>
#include <string.h>

#define BURST 64
#define FIRST_RETRY_NS 50

static uint64_t first_set(uint64_t own, uint64_t common, uint64_t fallback)
{
	if (own)
		return own;
	return common ? common : fallback;
}

static struct sim_port_options port_options(const struct sim_port_options *own, const struct sim_port_options *common)
{
	return (struct sim_port_options){
	        .bits_per_second = first_set(own->bits_per_second, common->bits_per_second, 100 * SIM_GBIT),
	        .delay_ns = first_set(own->delay_ns, common->delay_ns, 2500),
	        .mtu = first_set(own->mtu, common->mtu, 4200),
	        .black_hole_mtu = first_set(own->black_hole_mtu, common->black_hole_mtu, UINT32_MAX),
	        .buffer_bytes = first_set(own->buffer_bytes, common->buffer_bytes, UINT32_MAX),
	        .ecn_min_bytes = first_set(own->ecn_min_bytes, common->ecn_min_bytes, UINT32_MAX),
	        .ecn_max_bytes = first_set(own->ecn_max_bytes, common->ecn_max_bytes, 0),
	        .ring_delay_ns = first_set(own->ring_delay_ns, common->ring_delay_ns, 0),
	};
}

void sim_register_memory(struct sim_node *node, const void *address, size_t length)
{
	node->regions = sim_reallocate(node->regions, (node->region_count + 1) * sizeof(*node->regions));
	node->regions[node->region_count++] = (struct region){(uintptr_t)address, (uintptr_t)address + length};
}

void sim_deregister_memory(struct sim_node *node, const void *address)
{
	for (size_t i = node->region_count; i--;)
		if (node->regions[i].start == (uintptr_t)address)
			node->regions[i] = node->regions[--node->region_count];
}

static bool is_registered(void *context, const void *payload, size_t length)
{
	const struct sim_node *node = context;

	for (size_t i = 0; i < node->region_count; i++)
		if ((uintptr_t)payload >= node->regions[i].start && (uintptr_t)payload + length <= node->regions[i].end)
			return true;
	return false;
}

static struct port *add_port(struct sim_node *node)
{
	if (node->port_count == TIL_MAX_LINKS)
		sim_die("node %u has no link left", node->index);

	struct port *port = sim_reallocate(NULL, sizeof(*port));

	*port = (struct port){.node = node, .link = node->port_count};
	port->options = port_options(&node->options.port, &node->sim->options.port);
	port->link_options = (struct til_link_options){
	        .size = sizeof(struct til_link_options),
	        .mac = {0x02, 0x51, port->link, node->index >> 16, node->index >> 8, node->index},
	        .mtu = port->options.mtu,
	        .bits_per_second = port->options.bits_per_second,
	        .reads_in_place = port->options.ring_delay_ns ? is_registered : NULL,
	        .context = node,
	};
	node->ports[node->port_count++] = port;
	return port;
}

static void set_port(struct port *port, bool up)
{
	struct sim_node *node = port->node;

	port->up = up;
	for (unsigned lcore = 0; lcore < node->stack_count; lcore++) {
		if (!up)
			til_stack_link_down(node->stacks[lcore], port->link, "the simulated cable was pulled");
		else if (til_stack_link_up(node->stacks[lcore], port->link, &port->link_options))
			sim_die("link %u of node %u: %s", port->link, node->index, til_last_error());
	}
	sim_wake(node);
}

void sim_set_link(struct sim_node *node, unsigned link, bool up)
{
	set_port(node->ports[link], up);
	if (node->ports[link]->far_end)
		set_port(node->ports[link]->far_end, up);
}

unsigned sim_add_shared_link(struct sim_node *node, bool bonded)
{
	struct port *port = add_port(node);

	port->link_options.vlan = node->options.vlan;
	port->link_options.prefix_length = til_address_is_ipv4(sim_address(node)) ? 8 : 64;
	if (bonded)
		port->link_options.mac[2] = 0;
	set_port(port, true);
	return port->link;
}

static void aim(struct port *port, struct port *far_end)
{
	port->far_end = far_end;
	port->link_options.point_to_point = true;
	port->link_options.peer = *sim_address(far_end->node);
	memcpy(port->link_options.peer_mac, far_end->link_options.mac, 6);
}

unsigned sim_add_direct_link(struct sim_node *a, struct sim_node *b)
{
	struct port *at_a = add_port(a);
	struct port *at_b = add_port(b);

	aim(at_a, at_b);
	aim(at_b, at_a);
	sim_set_link(a, at_a->link, true);
	return at_a->link;
}

static void complete_stack_options(struct sim_node *node)
{
	struct til_stack_options *options = &node->options.stack;
	static const uint8_t unset[16];
	uint8_t *ip = options->address.ip;
	unsigned host = node->index + 1;

	options->size = sizeof(*options);
	options->lcore_count = first_set(options->lcore_count, 0, 1);
	options->address.udp_port = first_set(options->address.udp_port, 0, TIL_ROCE_UDP_PORT);
	if (memcmp(ip, unset, sizeof(unset)) != 0)
		return;
	if (node->sim->options.ipv6)
		ip[0] = 0xfd;
	else
		memcpy(ip + 10, (uint8_t[]){0xff, 0xff, 10}, 3);
	memcpy(ip + 13, (uint8_t[]){host >> 16, host >> 8, host}, 3);
}

struct sim_node *sim_add_node(struct sim *sim, const struct sim_node_options *options)
{
	struct sim_node *node = sim_reallocate(NULL, sizeof(*node));

	*node = (struct sim_node){.event.kind = EVENT_POLL, .sim = sim, .index = sim->node_count};
	node->retry_ns = FIRST_RETRY_NS;
	STAILQ_INIT(&node->inbox);
	if (options)
		node->options = *options;
	complete_stack_options(node);
	if (sim->node_count == sim->node_capacity) {
		sim->node_capacity = 2 * sim->node_capacity + 4;
		sim->nodes = sim_reallocate(sim->nodes, sim->node_capacity * sizeof(struct sim_node *));
	}
	sim->nodes[sim->node_count++] = node;

	for (; node->stack_count < node->options.stack.lcore_count; node->stack_count++) {
		struct til_stack_options stack = node->options.stack;

		stack.lcore = node->stack_count;
		stack.seed = first_set(stack.seed, 0, sim_random(sim));
		if (til_stack_create(&stack, &node->stacks[stack.lcore]))
			sim_die("node %u: %s", node->index, til_last_error());
		til_stack_advance(node->stacks[stack.lcore], sim->now_ns);
	}
	sim_add_shared_link(node, false);
	return node;
}

void node_destroy(struct sim_node *node)
{
	struct packet *packet;

	while ((packet = STAILQ_FIRST(&node->inbox))) {
		STAILQ_REMOVE_HEAD(&node->inbox, next);
		free(packet);
	}
	for (unsigned lcore = 0; lcore < node->stack_count; lcore++)
		til_stack_destroy(node->stacks[lcore]);
	for (unsigned link = 0; link < node->port_count; link++)
		free(node->ports[link]);
	free(node->regions);
	free(node);
}

struct til_stack *sim_stack(const struct sim_node *node)
{
	return node->stacks[0];
}

struct til_stack *sim_lcore(const struct sim_node *node, unsigned lcore)
{
	return node->stacks[lcore];
}

const struct til_address *sim_address(const struct sim_node *node)
{
	return &node->options.stack.address;
}

const uint8_t *sim_mac(const struct sim_node *node, unsigned link)
{
	return node->ports[link]->link_options.mac;
}

const struct sim_port_stats *sim_port_stats(const struct sim_node *node, unsigned link)
{
	return &node->ports[link]->stats;
}

void sim_set_app(struct sim_node *node, sim_app_fn *app, void *context)
{
	node->app = app;
	node->app_context = context;
	sim_wake(node);
}

void sim_wake_by(struct sim_node *node, uint64_t at_ns)
{
	if (at_ns < node->earliest_poll_ns)
		at_ns = node->earliest_poll_ns;
	if (at_ns != TIL_NEVER && (!node->event.slot || at_ns < node->event.at_ns))
		agenda_schedule(&node->sim->agenda, &node->event, at_ns);
}

void sim_wake(struct sim_node *node)
{
	sim_wake_by(node, node->sim->now_ns);
}

void sim_freeze(struct sim_node *node, uint64_t duration_ns)
{
	node->earliest_poll_ns = node->sim->now_ns + duration_ns;
	agenda_schedule(&node->sim->agenda, &node->event, node->earliest_poll_ns);
}

void sim_stop(struct sim_node *node)
{
	node->stopped = true;
}

static void hand_over(struct sim_node *node, unsigned link, const struct til_frame *stray)
{
	for (unsigned lcore = 1; lcore < node->stack_count; lcore++) {
		struct til_frame copy = *stray;

		if (stray->owner == lcore || stray->owner == TIL_OWNER_ALL)
			til_stack_receive(node->stacks[lcore], link, &copy, 1, node->sim->now_ns);
	}
}

static void receive_burst(struct sim_node *node)
{
	struct port *port = STAILQ_FIRST(&node->inbox)->port;
	struct packet *packets[BURST], *packet;
	struct til_frame frames[BURST];
	unsigned n = 0;

	while (n < BURST && (packet = STAILQ_FIRST(&node->inbox)) && packet->port == port) {
		STAILQ_REMOVE_HEAD(&node->inbox, next);
		frames[n] = (struct til_frame){.data = packet->data, .length = packet->length};
		packets[n++] = packet;
	}

	uint64_t strays = port->up ? til_stack_receive(node->stacks[0], port->link, frames, n, node->sim->now_ns) : 0;

	for (unsigned i = 0; i < n; i++) {
		if (strays >> i & 1)
			hand_over(node, port->link, &frames[i]);
		free(packets[i]);
	}
}

static uint64_t links_ready(const struct sim_node *node)
{
	uint64_t ready = 0;

	for (unsigned lcore = 0; lcore < node->stack_count; lcore++)
		ready |= til_stack_links_ready(node->stacks[lcore]);
	return ready;
}

static bool transmit_one(struct port *port)
{
	struct sim_node *node = port->node;

	for (unsigned tries = 0; tries < node->stack_count; tries++) {
		struct til_stack *stack = node->stacks[node->next_sender++ % node->stack_count];
		struct til_frame frame = {.data = node->sim->scratch};

		if ((til_stack_links_ready(stack) >> port->link & 1) &&
		    til_stack_transmit(stack, port->link, &frame, 1, node->sim->now_ns)) {
			wire_send(port, &frame);
			return true;
		}
	}
	return false;
}

/** Keep the cable busy until the next poll can come, and no longer. @return When to come back. */
static uint64_t transmit(struct port *port)
{
	struct sim_node *node = port->node;
	uint64_t horizon_ns = node->sim->now_ns + node->options.poll_ns;
	bool sent = false;

	while (!node->stopped && port->uplink_free_ps / SIM_PS_PER_NS <= horizon_ns) {
		if (transmit_one(port)) {
			sent = true;
			node->retry_ns = FIRST_RETRY_NS;
		} else if (sent) {
			break;
		} else {
			node->retry_ns = til_min(2 * node->retry_ns, SIM_MS);
			return node->sim->now_ns + node->retry_ns;
		}
	}
	return port->uplink_free_ps / SIM_PS_PER_NS;
}

void node_poll(struct sim_node *node)
{
	uint64_t now_ns = node->sim->now_ns;
	uint64_t next_ns = TIL_NEVER;

	if (node->stopped)
		return;
	node->earliest_poll_ns = now_ns + node->options.poll_ns;
	while (!STAILQ_EMPTY(&node->inbox))
		receive_burst(node);
	for (unsigned lcore = 0; lcore < node->stack_count; lcore++)
		til_stack_advance(node->stacks[lcore], now_ns);
	if (node->app)
		next_ns = node->app(node->app_context, now_ns);
	for (uint64_t ready = links_ready(node); ready; ready &= ready - 1)
		next_ns = til_min(next_ns, transmit(node->ports[__builtin_ctzll(ready)]));
	if (links_ready(node) && next_ns == TIL_NEVER)
		next_ns = now_ns;
	for (unsigned lcore = 0; lcore < node->stack_count; lcore++)
		next_ns = til_min(next_ns, til_stack_next_deadline(node->stacks[lcore]));
	sim_wake_by(node, next_ns > now_ns ? next_ns : now_ns + 1);
}
