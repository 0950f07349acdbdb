/* The one port of tillite0, with one RoCEv2 GID and the default partition. None of this opens the engine. */
#include "layer.h"

#undef ibv_query_port

enum {
	DEFAULT_PKEY = 0xffff,
	/* IPv6, UDP, the BTH, a RETH with immediate data, and the ICRC. */
	LONGEST_HEADERS = 40 + 8 + 12 + 20 + 4,
	/* In InfiniBand's codes: four lanes of 25 Gbit/s, and "link up". */
	WIDTH_4X = 2,
	SPEED_EDR = 32,
	PHYSICAL_LINK_UP = 5,
	SYSFS_GID_TYPE_ROCE_V2 = 1,
};

/* Private to rdma-core, whose ibv_devinfo and pyverbs call it. */
int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type);

static struct til_interface interface = {.size = sizeof(interface)};
static int interface_status;

static void find_interface(void)
{
	struct til_settings *settings = NULL;

	interface_status = til_settings_load(NULL, NULL, &settings);
	if (!interface_status)
		interface_status = til_host_shared_interface(settings, &interface);
	if (interface_status)
		til_log(TIL_LOG_ERROR, "tillite0 has no address: %s", til_last_error());
	til_settings_free(settings);
}

const struct til_interface *til_ibv_interface(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, find_interface);
	return interface_status ? refuse(-interface_status) : &interface;
}

static enum ibv_mtu active_mtu(void)
{
	enum ibv_mtu mtu = IBV_MTU_4096;

	while (mtu > IBV_MTU_256 && (128u << mtu) + LONGEST_HEADERS > interface.mtu)
		mtu--;
	return mtu;
}

int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attributes, size_t size)
{
	struct ibv_port_attr known = {
	        .state = IBV_PORT_ACTIVE,
	        .max_mtu = IBV_MTU_4096,
	        .active_mtu = active_mtu(),
	        .gid_tbl_len = 1,
	        .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
	        .max_msg_sz = TIL_MAX_MESSAGE,
	        .pkey_tbl_len = 1,
	        .lid = THIS_HOST_LID,
	        .max_vl_num = 1,
	        .active_width = WIDTH_4X,
	        .active_speed = SPEED_EDR,
	        .phys_state = PHYSICAL_LINK_UP,
	        .link_layer = IBV_LINK_LAYER_ETHERNET,
	};

	(void)context;
	if (port != PORT)
		return errno = EINVAL;
	memset(attributes, 0, size);
	memcpy(attributes, &known, til_min(size, sizeof(known)));
	return 0;
}

/* Only programs built with old headers come here, and their struct ends with @flags. */
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attributes)
{
	if (is_foreign(context))
		return SYSTEM(ibv_query_port)(context, port, attributes);
	return query_port(context, port, (void *)attributes, offsetof(struct ibv_port_attr, port_cap_flags2));
}

static bool has_entry(uint32_t port, uint32_t index)
{
	if (port == PORT && !index)
		return true;
	errno = EINVAL;
	return false;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	if (is_foreign(context))
		return SYSTEM(ibv_query_gid)(context, port, index, gid);
	if (!has_entry(port, (uint32_t)index))
		return -1;
	memcpy(gid, interface.address.ip, sizeof(*gid));
	return 0;
}

int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type)
{
	if (is_foreign(context))
		return SYSTEM(ibv_query_gid_type)(context, port, index, type);
	if (!has_entry(port, index))
		return -1;
	*type = SYSFS_GID_TYPE_ROCE_V2;
	return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                      uint32_t flags, size_t size)
{
	if (is_foreign(context))
		return SYSTEM(_ibv_query_gid_ex)(context, port, index, entry, flags, size);
	if (!has_entry(port, index) || flags || size < sizeof(*entry))
		return EINVAL;
	*entry = (struct ibv_gid_entry){
	        .port_num = PORT, .gid_type = IBV_GID_TYPE_ROCE_V2, .ndev_ifindex = interface.index};
	memcpy(&entry->gid, interface.address.ip, sizeof(entry->gid));
	return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t most, uint32_t flags,
                             size_t size)
{
	if (is_foreign(context))
		return SYSTEM(_ibv_query_gid_table)(context, entries, most, flags, size);
	return most && !_ibv_query_gid_ex(context, PORT, 0, entries, flags, size) ? 1 : -EINVAL;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	if (is_foreign(context))
		return SYSTEM(ibv_query_pkey)(context, port, index, pkey);
	if (!has_entry(port, (uint32_t)index))
		return -1;
	*pkey = DEFAULT_PKEY;
	return 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
	if (is_foreign(context))
		return SYSTEM(ibv_get_pkey_index)(context, port, pkey);
	return has_entry(port, pkey != DEFAULT_PKEY) ? 0 : -1;
}
