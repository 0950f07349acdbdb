#include "wire/build.h"

#include "wire/packet.h"

static uint8_t *write_ethernet(uint8_t *at, const struct til_flow *flow, uint16_t ethertype)
{
	struct til_ethernet *ethernet = (void *)at;
	struct til_vlan *vlan = (void *)(ethernet + 1);
	unsigned priority = flow->traffic_class >> 5;

	memcpy(ethernet->destination, flow->destination_mac, 6);
	memcpy(ethernet->source, flow->source_mac, 6);
	ethernet->type = htobe16(flow->vlan ? TIL_ETHERTYPE_VLAN : ethertype);
	if (!flow->vlan)
		return (uint8_t *)vlan;
	vlan->tag = htobe16((uint16_t)(priority << 13 | flow->vlan));
	vlan->type = htobe16(ethertype);
	return (uint8_t *)(vlan + 1);
}

static uint8_t *write_ipv4(uint8_t *at, const struct til_flow *flow)
{
	struct til_ipv4 *ip = (void *)at;

	ip->version_and_length = 0x45;
	ip->traffic_class = flow->traffic_class;
	ip->fragment = htobe16(TIL_IPV4_DONT_FRAGMENT);
	ip->hop_limit = TIL_HOP_LIMIT;
	ip->protocol = TIL_IP_PROTOCOL_UDP;
	memcpy(ip->source, flow->source->ip + 12, 4);
	memcpy(ip->destination, flow->destination->ip + 12, 4);
	return (uint8_t *)(ip + 1);
}

static uint8_t *write_ipv6(uint8_t *at, const struct til_flow *flow)
{
	struct til_ipv6 *ip = (void *)at;

	ip->version_class_flow = htobe32(6u << 28 | (uint32_t)flow->traffic_class << 20);
	ip->protocol = TIL_IP_PROTOCOL_UDP;
	ip->hop_limit = TIL_HOP_LIMIT;
	memcpy(ip->source, flow->source->ip, 16);
	memcpy(ip->destination, flow->destination->ip, 16);
	return (uint8_t *)(ip + 1);
}

void til_template_init(struct til_template *shared, const struct til_flow *flow)
{
	bool ipv4 = til_address_is_ipv4(flow->destination);

	*shared = (struct til_template){.ipv4 = ipv4, .peer_lcore = flow->source_port % TIL_MAX_LCORES};

	uint8_t *ip = write_ethernet(shared->bytes, flow, ipv4 ? TIL_ETHERTYPE_IPV4 : TIL_ETHERTYPE_IPV6);
	struct til_udp *udp = (void *)(ipv4 ? write_ipv4(ip, flow) : write_ipv6(ip, flow));
	struct til_bth *bth = (void *)(udp + 1);

	udp->source_port = htobe16(flow->source_port);
	udp->destination_port = htobe16(flow->destination->udp_port);
	bth->pkey = htobe16(TIL_DEFAULT_PKEY);
	bth->qp_num = htobe32(flow->qp_num);
	shared->ip_at = (uint8_t)(ip - shared->bytes);
	shared->bth_at = (uint8_t)((uint8_t *)bth - shared->bytes);
	shared->ipv4_sum = ipv4 ? til_ipv4_sum(ip) : 0;
}
