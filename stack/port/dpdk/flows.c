/* Steering with rte_flow. A tillite peer names the lcore in the low bits of its UDP source port. */
#include "net/ip.h"
#include "port/dpdk/port.h"

#include <errno.h>
#include <rte_flow.h>

enum {
	LCORE_PRIORITY,
	ENDPOINT_PRIORITY
};

struct rule {
	uint32_t priority;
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
	struct rte_flow_item_udp udp = {
	        .hdr = {.src_port = rte_cpu_to_be_16(rule.lcore), .dst_port = rte_cpu_to_be_16(endpoint->udp_port)}};
	struct rte_flow_item_udp udp_mask = {
	        .hdr = {.src_port = rte_cpu_to_be_16(rule.source_port_mask), .dst_port = UINT16_MAX}};
	struct rte_flow_action_queue queue = {.index = rule.lcore};
	struct rte_flow_action actions[] = {{RTE_FLOW_ACTION_TYPE_QUEUE, &queue}, {RTE_FLOW_ACTION_TYPE_END, NULL}};
	struct rte_flow_item pattern[5] = {{.type = RTE_FLOW_ITEM_TYPE_ETH}}, *item = pattern + 1;

	memcpy(&ipv4.hdr.dst_addr, ip_bytes(endpoint->ip), sizeof(ipv4.hdr.dst_addr));
	memcpy(&ipv6.hdr.dst_addr, endpoint->ip, sizeof(ipv6.hdr.dst_addr));
	memset(&ipv6_mask.hdr.dst_addr, 0xff, sizeof(ipv6_mask.hdr.dst_addr));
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

int flows_steer_to_endpoint(const struct dpdk_port *port)
{
	struct rte_flow_error error = {0};

	if (create_rule(port, (struct rule){.priority = ENDPOINT_PRIORITY}, &error))
		return 0;
	return til_fail(-EIO,
	                "port %s takes no flow rule (%s), so no frame could reach tillite; "
	                "run `tillite doctor`, or set `profile` to kernel",
	                port->base.name, cause(&error));
}

void flows_steer_to_lcores(const struct dpdk_port *port)
{
	struct rule rule = {.priority = LCORE_PRIORITY, .source_port_mask = (1 << TIL_LCORE_BITS) - 1};
	struct rte_flow_error error = {.message = "it has too few queues"};

	if (port->base.config->lcores == 1)
		return;
	for (; rule.lcore < port->rx_queues && port->rx_queues > 1; rule.lcore++) {
		struct rte_flow_error refusal = {0};

		if (!create_rule(port, rule, &refusal)) {
			error = refusal;
			break;
		}
	}
	if (rule.lcore < port->base.config->lcores)
		til_log(TIL_LOG_WARNING,
		        "port %s cannot steer frames to every lcore (%s); using software hand-off, which is slower",
		        port->base.name, cause(&error));
}
