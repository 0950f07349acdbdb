/* Steering with rte_flow. A tillite peer names the lcore in the low bits of its UDP source port. */
#include "net/ip.h"
#include "port/dpdk/port.h"

#include <errno.h>
#include <rte_flow.h>

/* Some mlx5 devices have no third priority. */
enum {
	SOURCE_PRIORITY,
	LCORE_PRIORITY
};

struct rule {
	uint32_t priority;
	const uint8_t *source_ip; /* NULL for any. */
	uint16_t source_port;
	uint16_t source_port_mask;
	uint16_t lcore;
};

static struct rte_flow *create_rule(const struct dpdk_port *port, struct rule rule, struct rte_flow_error *error)
{
	const struct til_address *endpoint = &port->base.config->endpoint->address;
	uint16_t vlan_id = port->base.link_options.vlan;
	struct rte_flow_item_vlan vlan = {.hdr.vlan_tci = rte_cpu_to_be_16(vlan_id)};
	struct rte_flow_item_vlan vlan_mask = {.hdr.vlan_tci = RTE_BE16(0x0fff)};
	struct rte_flow_item_ipv4 ipv4 = {0}, ipv4_mask = {.hdr.dst_addr = UINT32_MAX};
	struct rte_flow_item_ipv6 ipv6 = {0}, ipv6_mask = {0};
	struct rte_flow_item_udp udp = {.hdr = {.src_port = rte_cpu_to_be_16(rule.source_port),
	                                        .dst_port = rte_cpu_to_be_16(endpoint->udp_port)}};
	struct rte_flow_item_udp udp_mask = {
	        .hdr = {.src_port = rte_cpu_to_be_16(rule.source_port_mask), .dst_port = UINT16_MAX}};
	struct rte_flow_action_queue queue = {.index = rule.lcore};
	struct rte_flow_action actions[] = {{RTE_FLOW_ACTION_TYPE_QUEUE, &queue}, {RTE_FLOW_ACTION_TYPE_END, NULL}};
	struct rte_flow_item pattern[5] = {{.type = RTE_FLOW_ITEM_TYPE_ETH}}, *item = pattern + 1;

	memcpy(&ipv4.hdr.dst_addr, ip_bytes(endpoint->ip), sizeof(ipv4.hdr.dst_addr));
	memcpy(&ipv6.hdr.dst_addr, endpoint->ip, sizeof(ipv6.hdr.dst_addr));
	memset(&ipv6_mask.hdr.dst_addr, 0xff, sizeof(ipv6_mask.hdr.dst_addr));
	if (rule.source_ip) {
		memcpy(&ipv4.hdr.src_addr, rule.source_ip, sizeof(ipv4.hdr.src_addr));
		memcpy(&ipv6.hdr.src_addr, rule.source_ip, sizeof(ipv6.hdr.src_addr));
		ipv4_mask.hdr.src_addr = UINT32_MAX;
		memset(&ipv6_mask.hdr.src_addr, 0xff, sizeof(ipv6_mask.hdr.src_addr));
	}
	/* Without the item, a rule matches tagged frames too. Those that carry only a priority must get through. */
	if (vlan_id)
		*item++ = (struct rte_flow_item){.type = RTE_FLOW_ITEM_TYPE_VLAN, .spec = &vlan, .mask = &vlan_mask};
	if (til_address_is_ipv4(endpoint))
		*item++ = (struct rte_flow_item){.type = RTE_FLOW_ITEM_TYPE_IPV4, .spec = &ipv4, .mask = &ipv4_mask};
	else
		*item++ = (struct rte_flow_item){.type = RTE_FLOW_ITEM_TYPE_IPV6, .spec = &ipv6, .mask = &ipv6_mask};
	*item++ = (struct rte_flow_item){.type = RTE_FLOW_ITEM_TYPE_UDP, .spec = &udp, .mask = &udp_mask};
	*item = (struct rte_flow_item){.type = RTE_FLOW_ITEM_TYPE_END};
	return rte_flow_create(port->id, &(struct rte_flow_attr){.ingress = 1, .priority = rule.priority}, pattern,
	                       actions, error);
}

static const char *cause(const struct rte_flow_error *error)
{
	return error->message ? error->message : eal_reason(rte_errno);
}

/*
 * Add a rule for each value of the source port's low bits. Values that name no lcore come from other stacks, and are
 * spread over the queues. @return How many rules the port took.
 */
static unsigned steer_to_lcores(const struct dpdk_port *port, uint32_t priority, struct rte_flow_error *error)
{
	struct rule rule = {.priority = priority, .source_port_mask = TIL_MAX_LCORES - 1};

	for (; rule.source_port < TIL_MAX_LCORES; rule.source_port++) {
		rule.lcore = rule.source_port % port->rx_queues;
		*error = (struct rte_flow_error){0};
		if (!create_rule(port, rule, error))
			break;
	}
	return rule.source_port;
}

static int steer_to_first_queue(const struct dpdk_port *port)
{
	struct rte_flow_error error = {0};

	if (create_rule(port, (struct rule){.priority = LCORE_PRIORITY}, &error))
		return 0;
	return til_fail(-EIO,
	                "port %s takes no flow rule (%s), so no frame could reach tillite; "
	                "run `tillite doctor`, or set `profile` to udp",
	                port->base.name, cause(&error));
}

int flows_open(struct dpdk_port *port, bool isolated)
{
	struct rte_flow_error error = {0};
	unsigned lcores = port->base.config->lcores;
	unsigned rules = port->rx_queues > 1 ? steer_to_lcores(port, LCORE_PRIORITY, &error) : 0;
	int status = rules ? strays_open(port) : 0;

	/* Some drivers know only one priority. */
	if (!rules && port->rx_queues > 1 && !isolated)
		rules = steer_to_lcores(port, SOURCE_PRIORITY, &error);
	/* This overlaps the rules that were taken, which is harmless: any queue can hand a frame over. */
	if (!status && isolated && rules < TIL_MAX_LCORES)
		status = steer_to_first_queue(port);
	if (!status && lcores > 1 && (rules < TIL_MAX_LCORES || port->rx_queues < lcores))
		til_log(TIL_LOG_WARNING,
		        "port %s cannot steer frames to every lcore (%s); using software hand-off, which is slower",
		        port->base.name, port->rx_queues < lcores ? "it has too few queues" : cause(&error));
	return status;
}

struct rte_flow *flows_steer_source(const struct dpdk_port *port, const struct flow_source *source, uint16_t lcore)
{
	struct rte_flow_error error = {0};
	struct rte_flow *flow = create_rule(
	        port, (struct rule){SOURCE_PRIORITY, source->ip, source->udp_port, UINT16_MAX, lcore}, &error);

	if (!flow)
		til_fail(-EIO,
		         "port %s takes no flow rule for a connection (%s); using software hand-off, which is slower",
		         port->base.name, cause(&error));
	return flow;
}

void flows_remove(const struct dpdk_port *port, struct rte_flow *flow)
{
	if (flow)
		rte_flow_destroy(port->id, flow, &(struct rte_flow_error){0});
}
