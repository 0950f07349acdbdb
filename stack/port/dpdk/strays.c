/*
 * Flow rules for peers that do not name the lcore in their source port, as RDMA NICs do not. An lcore that gets
 * another's frame notes its source, and the control thread adds a rule for that source. Until then, and whenever a rule
 * is missing or wrong, the engine hands frames over in software.
 */
#include "port/dpdk/port.h"
#include "wire/headers.h"

#include <errno.h>
#include <stdlib.h>
#include <tillite/crc.h>

enum {
	NOTES = 64,       /* For each lcore. A source that finds its note taken is noted by a later frame. */
	MAX_RULES = 4096, /* Nothing says when a connection ends, so beyond this the oldest rule goes. */
};

/* Two connections may share a source and differ in lcore. Changing their rule reorders frames, so it is rare. */
#define RULE_HOLD_NS UINT64_C(10000000000)

struct stray_note {
	atomic_bool is_full; /* Set by the lcore, cleared by the control thread. */
	struct flow_source source;
	uint16_t owner;
};

struct stray_rule {
	struct flow_source source;
	uint16_t lcore;
	uint64_t made_ns;
	struct rte_flow *flow; /* NULL if the port refused it. */
};

struct strays {
	atomic_bool has_notes;
	bool warned;
	unsigned rule_count;
	struct stray_rule rules[MAX_RULES];
	struct stray_note notes[][NOTES];
};

int strays_open(struct dpdk_port *port)
{
	port->strays = calloc(1, sizeof(struct strays) + port->rx_queues * sizeof(*port->strays->notes));
	return port->strays ? 0 : til_fail(-ENOMEM, "out of memory for a port");
}

/*
 * Datagrams from one source go to any lcore, so only connections count. A frame with a single owner is RoCEv2. The
 * stack has checked its headers but not its ICRC, and a damaged one could name the wrong lcore.
 */
static bool is_intact_rc(const uint8_t *ip, const struct til_udp *udp)
{
	const struct til_bth *bth = (const void *)(udp + 1);
	size_t icrc_at = (size_t)((const uint8_t *)udp - ip) + be16toh(udp->length) - TIL_ICRC_SIZE;

	return bth->opcode < TIL_OP_UD_SEND && til_icrc(ip, icrc_at) == le32toh(til_load32(ip + icrc_at));
}

void strays_note(struct port_queue *queue, const struct til_frame *frame)
{
	const struct dpdk_port *port = (const struct dpdk_port *)queue->port;
	const struct til_address *self = &port->base.config->endpoint->address;
	const struct til_ethernet *ethernet = (const void *)frame->data;
	bool ipv4 = til_address_is_ipv4(self), tagged = ethernet->type == htobe16(TIL_ETHERTYPE_VLAN);
	const uint8_t *ip = (const uint8_t *)(ethernet + 1) + (tagged ? sizeof(struct til_vlan) : 0);
	const struct til_ipv4 *v4 = (const void *)ip;
	const struct til_ipv6 *v6 = (const void *)ip;
	const struct til_udp *udp = ipv4 ? (const void *)(v4 + 1) : (const void *)(v6 + 1);

	if (!port->strays || frame->owner >= port->rx_queues)
		return;

	struct flow_source source = {.udp_port = be16toh(udp->source_port)};

	memcpy(source.ip, ipv4 ? v4->source : v6->source, ipv4 ? sizeof(v4->source) : sizeof(v6->source));

	unsigned hash = source.udp_port ^ source.udp_port >> TIL_LCORE_BITS ^ source.ip[ipv4 ? 3 : 15];
	struct stray_note *note = &port->strays->notes[queue->lcore][hash % NOTES];

	if (note->is_full || !is_intact_rc(ip, udp))
		return;
	note->source = source;
	note->owner = frame->owner;
	note->is_full = true;
	port->strays->has_notes = true;
}

/* @return The source's rule, or else an unused one, or else the oldest. */
static struct stray_rule *find_rule(struct strays *strays, const struct flow_source *source)
{
	struct stray_rule *oldest = strays->rules;

	for (struct stray_rule *rule = strays->rules; rule < strays->rules + strays->rule_count; rule++) {
		if (!memcmp(&rule->source, source, sizeof(*source)))
			return rule;
		if (rule->made_ns < oldest->made_ns)
			oldest = rule;
	}
	return strays->rule_count < MAX_RULES ? &strays->rules[strays->rule_count++] : oldest;
}

static void steer(struct dpdk_port *port, const struct stray_note *note)
{
	struct stray_rule *rule = find_rule(port->strays, &note->source);
	bool is_done =
	        rule->flow && rule->lcore == note->owner && !memcmp(&rule->source, &note->source, sizeof(rule->source));
	uint64_t now = til_clock_ns();

	if (is_done || (rule->made_ns && now - rule->made_ns < RULE_HOLD_NS))
		return;
	eal_lock();
	flows_remove(port, rule->flow);
	*rule = (struct stray_rule){note->source, note->owner, now,
	                            flows_steer_source(port, &note->source, note->owner)};
	eal_unlock();
	if (!rule->flow && !port->strays->warned)
		til_log(TIL_LOG_WARNING, "%s", til_last_error());
	port->strays->warned |= !rule->flow;
}

void strays_steer(struct dpdk_port *port)
{
	if (!port->strays || !atomic_exchange(&port->strays->has_notes, false))
		return;
	for (unsigned lcore = 0; lcore < port->rx_queues; lcore++) {
		for (struct stray_note *note = port->strays->notes[lcore]; note < port->strays->notes[lcore] + NOTES;
		     note++) {
			if (note->is_full) {
				steer(port, note);
				note->is_full = false;
			}
		}
	}
}
