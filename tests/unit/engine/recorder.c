#include "recorder.h"

#include <arpa/inet.h>
#include <criterion/criterion.h>
#include <linux/capability.h>
#include <rte_flow.h>
#include <stdarg.h>
#include <sys/resource.h>

#define WRAP(result, name, ...)                                                                                        \
	result __real_##name(__VA_ARGS__);                                                                             \
	result __wrap_##name(__VA_ARGS__);                                                                             \
	result __wrap_##name(__VA_ARGS__)

enum {
	NICS = 4,
	QUEUES = 8
};

static struct nic {
	uint16_t port;
	bool exists;
	bool started;
	uint64_t tx_offloads;
	bool wants_interrupts;
	uint16_t tx_queues;
} nics[NICS];

struct recorder recorder = {.kernel_mtu = RECORDER_KERNEL_MTU};
static struct rte_mbuf *kept[RECORDER_FRAMES];
static unsigned kept_count;

static struct nic *nic_of(uint16_t port)
{
	for (struct nic *nic = nics; nic < nics + NICS; nic++)
		if (nic->exists && nic->port == port)
			return nic;
	return NULL;
}

/* @return -EIO if the call is to fail. */
static TIL_PRINTF(1, 2) int record(const char *format, ...)
{
	size_t used = strlen(recorder.calls);
	char line[256];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	snprintf(recorder.calls + used, sizeof(recorder.calls) - used, "%s\n", line);
	return recorder.failing && !strncmp(line, recorder.failing, strlen(recorder.failing)) ? -EIO : 0;
}

WRAP(int, capget, struct __user_cap_header_struct *header, struct __user_cap_data_struct *sets)
{
	(void)header;
	sets->effective = recorder.lacks_net_raw ? ~CAP_TO_MASK(CAP_NET_RAW) : ~0u;
	if (recorder.lock_limit)
		sets->effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
	return 0;
}

WRAP(int, getrlimit64, int resource, struct rlimit64 *limit)
{
	int status = __real_getrlimit64(resource, limit);

	if (resource == RLIMIT_MEMLOCK && recorder.lock_limit)
		limit->rlim_cur = recorder.lock_limit;
	return status;
}

/* Hugepages and the PCI bus are only written down. */
WRAP(int, rte_eal_init, int count, char **words)
{
	char *ordinary[] = {"test",  "--no-huge", "--no-pci", "--no-shconf", "--no-telemetry",
	                    "-m160", NULL,        NULL,       NULL};
	char *at = recorder.eal_arguments;
	int used = 6;

	for (int i = 1; i < count; i++) {
		at += sprintf(at, "%s%s", i > 1 ? " " : "", words[i]);
		if (!strncmp(words[i], "--lcores", 8) || !strncmp(words[i], "--file-prefix", 13))
			ordinary[used++] = words[i];
	}
	return __real_rte_eal_init(used, ordinary);
}

WRAP(int, rte_dev_probe, const char *device)
{
	struct nic *nic = nics;
	char name[32], arguments[48];

	if (record("probe %s", device))
		return -EIO;
	while (nic->exists)
		nic++;
	snprintf(name, sizeof(name), "net_null_nic%d", (int)(nic - nics));
	*nic = (struct nic){.exists = true};
	snprintf(arguments, sizeof(arguments), "%s,no-rx=1", name);
	return __real_rte_dev_probe(arguments) ? -EIO : rte_eth_dev_get_port_by_name(name, &nic->port);
}

WRAP(int, rte_flow_isolate, uint16_t port, int set, struct rte_flow_error *error)
{
	(void)error;
	return nic_of(port)->started ? -EBUSY : record("isolate %d", set);
}

WRAP(int, rte_eth_dev_info_get, uint16_t port, struct rte_eth_dev_info *info)
{
	int status = __real_rte_eth_dev_info_get(port, info);

	if (nic_of(port)) {
		info->max_rx_queues = info->max_tx_queues = QUEUES;
		info->flow_type_rss_offloads = RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP;
		info->rx_offload_capa =
		        RTE_ETH_RX_OFFLOAD_SCATTER | RTE_ETH_RX_OFFLOAD_CHECKSUM | RTE_ETH_RX_OFFLOAD_VLAN_STRIP;
		info->tx_offload_capa = RTE_ETH_TX_OFFLOAD_MULTI_SEGS | RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE |
		                        RTE_ETH_TX_OFFLOAD_VLAN_INSERT | RTE_ETH_TX_OFFLOAD_IPV4_CKSUM;
	}
	return status;
}

WRAP(int, rte_eth_dev_configure, uint16_t port, uint16_t rx, uint16_t tx, const struct rte_eth_conf *asked)
{
	if (!nic_of(port))
		return __real_rte_eth_dev_configure(port, rx, tx, asked);
	recorder.kernel_mtu = asked->rxmode.mtu ? asked->rxmode.mtu : RTE_ETHER_MTU;
	nic_of(port)->tx_offloads = asked->txmode.offloads;
	nic_of(port)->tx_queues = tx;
	nic_of(port)->wants_interrupts = asked->intr_conf.rxq;
	cr_expect_eq(asked->rxmode.offloads, 0, "the stack reads tags itself, and vector receive excludes scatter");
	if (record("configure %u+%u queues", rx, tx))
		return -EIO;
	return __real_rte_eth_dev_configure(port, rx, tx, &(struct rte_eth_conf){0});
}

WRAP(int, rte_eth_rx_queue_setup, uint16_t port, uint16_t queue, uint16_t depth, unsigned node,
     const struct rte_eth_rxconf *options, struct rte_mempool *pool)
{
	struct nic *nic = nic_of(port);

	if (nic) {
		cr_expect_geq(rte_pktmbuf_data_room_size(pool) - RTE_PKTMBUF_HEADROOM,
		              recorder.kernel_mtu + RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN,
		              "a buffer holds the largest frame");
		cr_expect_gt(pool->size, 2u * depth, "the pool outlasts full rings");
	}
	return nic && record("rx queue %u", queue)
	               ? -EIO
	               : __real_rte_eth_rx_queue_setup(port, queue, depth, node, options, pool);
}

WRAP(int, rte_eth_tx_queue_setup, uint16_t port, uint16_t queue, uint16_t depth, unsigned node,
     const struct rte_eth_txconf *options)
{
	return nic_of(port) && record("tx queue %u", queue)
	               ? -EIO
	               : __real_rte_eth_tx_queue_setup(port, queue, depth, node, options);
}

void recorder_free_sent(void)
{
	while (kept_count)
		rte_pktmbuf_free(kept[--kept_count]);
}

/* The null driver then frees the mbufs, so those that are kept get a second reference. */
static uint16_t transmit_burst(uint16_t port, uint16_t index, struct rte_mbuf **mbufs, uint16_t n, void *context)
{
	const struct nic *nic = context;

	(void)port, (void)index;
	if (recorder.stalled)
		return 0;
	cr_assert_leq(recorder.sent_count + n, RECORDER_FRAMES);
	for (unsigned i = 0; i < n; i++) {
		struct recorded_frame *frame = &recorder.sent[recorder.sent_count++];

		*frame = (struct recorded_frame){.segments = mbufs[i]->nb_segs};
		for (struct rte_mbuf *part = mbufs[i]; part; frame->length += part->data_len, part = part->next)
			memcpy(frame->data + frame->length, rte_pktmbuf_mtod(part, void *), part->data_len);
		cr_assert_eq(frame->length, mbufs[i]->pkt_len);
		cr_assert(frame->segments == 1 || nic->tx_offloads == RTE_ETH_TX_OFFLOAD_MULTI_SEGS,
		          "chains need their offload, and exclude fast freeing");
		rte_pktmbuf_refcnt_update(mbufs[i], 1);
		kept[kept_count++] = mbufs[i];
	}
	if (!recorder.keeps_sent)
		recorder_free_sent();
	return n;
}

WRAP(int, rte_eth_dev_start, uint16_t port)
{
	struct nic *nic = nic_of(port);
	int status = nic && (record("start") || (nic->wants_interrupts && recorder.lacks_interrupts))
	                     ? -EIO
	                     : __real_rte_eth_dev_start(port);

	if (nic && !status) {
		nic->started = true;
		for (uint16_t index = 0; index < nic->tx_queues; index++)
			cr_assert(rte_eth_add_tx_callback(port, index, transmit_burst, nic));
	}
	return status;
}

static int describe_item(char *text, const struct rte_flow_item *item)
{
	const struct rte_flow_item_udp *udp = item->spec, *udp_mask = item->mask;
	const struct rte_flow_item_ipv4 *ipv4 = item->spec, *ipv4_mask = item->mask;
	char ip[INET6_ADDRSTRLEN];

	cr_expect_null(item->last, "mlx5 takes no ranges");
	switch (item->type) {
	case RTE_FLOW_ITEM_TYPE_ETH:
		return sprintf(text, "eth");
	case RTE_FLOW_ITEM_TYPE_IPV4:
		return sprintf(text, " / ipv4 to %s/%d", inet_ntop(AF_INET, &ipv4->hdr.dst_addr, ip, sizeof(ip)),
		               __builtin_popcount(ipv4_mask->hdr.dst_addr));
	case RTE_FLOW_ITEM_TYPE_UDP:
		return sprintf(text, " / udp from %u/%#x to %u/%#x", ntohs(udp->hdr.src_port),
		               ntohs(udp_mask->hdr.src_port), ntohs(udp->hdr.dst_port), ntohs(udp_mask->hdr.dst_port));
	default:
		return sprintf(text, " / unknown item");
	}
}

WRAP(struct rte_flow *, rte_flow_create, uint16_t port, const struct rte_flow_attr *attributes,
     const struct rte_flow_item *pattern, const struct rte_flow_action *actions, struct rte_flow_error *error)
{
	char text[200], *at = text;

	cr_expect(attributes->ingress && !attributes->group, "a group above 0 would need CAP_SYS_RAWIO");
	cr_expect(actions[0].type == RTE_FLOW_ACTION_TYPE_QUEUE && actions[1].type == RTE_FLOW_ACTION_TYPE_END);
	for (; pattern->type != RTE_FLOW_ITEM_TYPE_END; pattern++)
		at += describe_item(at, pattern);
	error->message = "the hardware refuses";
	if (!nic_of(port)->started || record("flow at priority %u: %s -> queue %u", attributes->priority, text,
	                                     ((const struct rte_flow_action_queue *)actions->conf)->index))
		return NULL;
	return (struct rte_flow *)&recorder;
}

WRAP(int, rte_dev_dma_map, struct rte_device *device, void *address, uint64_t iova, size_t length)
{
	(void)device, (void)iova;
	cr_expect(rte_mem_virt2memseg_list(address), "only memory that DPDK knows can be mapped");
	return record("map %zu bytes", length) ? -1 : 0;
}

WRAP(int, rte_dev_dma_unmap, struct rte_device *device, void *address, uint64_t iova, size_t length)
{
	(void)device, (void)iova;
	cr_expect(rte_mem_virt2memseg_list(address), "unmapping comes before unregistering");
	return record("unmap %zu bytes", length);
}

WRAP(int, rte_eth_dev_stop, uint16_t port)
{
	if (nic_of(port)) {
		record("stop");
		recorder_free_sent();
	}
	return __real_rte_eth_dev_stop(port);
}

WRAP(int, rte_eth_dev_close, uint16_t port)
{
	if (nic_of(port)) {
		record("close");
		nic_of(port)->exists = false;
	}
	return __real_rte_eth_dev_close(port);
}
