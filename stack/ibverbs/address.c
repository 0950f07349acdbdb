/* Address handles. */
#include "layer.h"

#include <netinet/ip.h>

/* Programs that exchange only LIDs give no GID. The stack takes an address of zeros for this host. */
int address_of(const struct ibv_ah_attr *attributes, struct til_address *peer)
{
	*peer = (struct til_address){0};
	if (attributes->port_num > PORT || (attributes->is_global && attributes->grh.sgid_index))
		return EINVAL;
	if (attributes->is_global)
		memcpy(peer->ip, &attributes->grh.dgid, sizeof(peer->ip));
	return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attributes)
{
	if (is_foreign(pd->context))
		return SYSTEM(ibv_create_ah)(pd, attributes);
	struct ah wanted = {{pd->context, pd}}, *ah;

	if (address_of(attributes, &wanted.peer) || (!attributes->is_global && attributes->dlid != THIS_HOST_LID))
		return refuse(EINVAL);
	if (!(ah = malloc(sizeof(*ah))))
		return NULL;
	*ah = wanted;
	return &ah->ibv;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	if (is_foreign(ah->context))
		return SYSTEM(ibv_destroy_ah)(ah);
	free(ah);
	return 0;
}

/* Over IPv4, the place of the GRH holds 20 unused bytes and then the IP header. */
int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh,
                        struct ibv_ah_attr *attributes)
{
	if (is_foreign(context))
		return SYSTEM(ibv_init_ah_from_wc)(context, port, wc, grh, attributes);
	*attributes = (struct ibv_ah_attr){.port_num = port};
	if (!(wc->wc_flags & IBV_WC_GRH))
		return 0;
	attributes->is_global = 1;
	attributes->grh.hop_limit = MAXTTL;
	if (til_address_is_ipv4(&til_ibv_interface()->address)) {
		uint8_t *gid = attributes->grh.dgid.raw;
		const uint8_t *ip = (const uint8_t *)(grh + 1) - sizeof(struct iphdr);

		gid[10] = gid[11] = 0xff;
		memcpy(gid + 12, ip + offsetof(struct iphdr, saddr), sizeof(in_addr_t));
	} else {
		memcpy(&attributes->grh.dgid, (const uint8_t *)grh + offsetof(struct ibv_grh, sgid), sizeof(grh->sgid));
	}
	return 0;
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port)
{
	struct ibv_ah_attr attributes;

	return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attributes) ? NULL : ibv_create_ah(pd, &attributes);
}
