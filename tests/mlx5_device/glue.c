/*
 * The driver reaches libibverbs only through the table that `mlx5_glue` points to. Preloading this library puts its
 * own definition of that pointer first. The positions are those of DPDK 22.11.
 */
#include "device.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
	TABLE_SIZE = 119,
	UAR_BYTES = 4096,
	UAR_SEND_DOORBELL_AT = 0x800
};

static void not_modelled(void)
{
	fputs("software mlx5 device: the driver called a glue function that is not modelled\n", stderr);
	abort();
}

static int succeed(void)
{
	return 0;
}

static int unsupported(void)
{
	return errno = EOPNOTSUPP;
}

static void *create_nothing(void)
{
	errno = EOPNOTSUPP;
	return NULL;
}

static int release(void *memory)
{
	free(memory);
	return 0;
}

static struct ibv_pd *allocate_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = calloc(1, sizeof(*pd));

	if (pd)
		pd->context = context;
	return pd;
}

static int describe_object(struct mlx5dv_obj *object, uint64_t type)
{
	if (type != MLX5DV_OBJ_PD)
		return unsupported();
	object->pd.out->pdn = 1;
	return 0;
}

static int query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	*attributes = (struct ibv_device_attr){
	        .fw_ver = "software", .max_qp = 1 << 17, .max_cq = 1 << 24, .max_qp_wr = 1 << 15, .max_sge = 30};
	return device_of(context)->is_removed ? EIO : 0;
}

static int query_device_ex(struct ibv_context *context, const void *input, struct ibv_device_attr_ex *attributes)
{
	(void)input;
	attributes->rss_caps.max_rwq_indirection_table_size = 2048;
	return query_device(context, &attributes->orig_attr);
}

static int query_mlx5_device(struct ibv_context *context, struct mlx5dv_context *attributes)
{
	(void)context;
	*attributes =
	        (struct mlx5dv_context){.flags = MLX5DV_CONTEXT_FLAGS_MPW_ALLOWED | MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW};
	return 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attributes)
{
	(void)context, (void)port;
	*attributes = (struct ibv_port_attr){.state = IBV_PORT_ACTIVE, .link_layer = IBV_LINK_LAYER_ETHERNET};
	return 0;
}

/* Nothing reads the doorbell page: the device polls each queue's doorbell record. */
static struct mlx5dv_devx_uar *allocate_uar(void)
{
	struct page {
		struct mlx5dv_devx_uar uar;
		uint8_t bytes[UAR_BYTES];
	} *page = calloc(1, sizeof(*page));

	if (!page)
		return NULL;
	page->uar.base_addr = page->bytes;
	page->uar.reg_addr = page->bytes + UAR_SEND_DOORBELL_AT;
	return &page->uar;
}

/* For asynchronous commands, of which the driver sends none without flow counters. */
static struct mlx5dv_devx_cmd_comp *create_command_channel(void)
{
	struct mlx5dv_devx_cmd_comp *channel = malloc(sizeof(*channel));

	if (channel)
		channel->fd = eventfd(0, EFD_CLOEXEC);
	return channel;
}

static void destroy_command_channel(struct mlx5dv_devx_cmd_comp *channel)
{
	close(channel->fd);
	free(channel);
}

#pragma GCC diagnostic ignored "-Woverride-init"
static const void *const table[TABLE_SIZE] = {
        [0] = "", /* The version, which is empty unless the glue is a library of its own. */
        [1 ... TABLE_SIZE - 1] = not_modelled,
        [1] = succeed, /* fork_init */
        [2] = allocate_pd,
        [3] = release, /* dealloc_pd */
        [6] = list_devices,
        [7] = release,        /* free_device_list */
        [8] = create_nothing, /* open_device, without DevX */
        [10] = close_device,
        [11] = query_device,
        [12] = query_device_ex,
        [15] = query_port,
        [29] = release, /* destroy_flow_action */
        [34] = register_region,
        [37] = deregister_region,
        [46] = succeed, /* ack_async_event */
        [47] = get_async_event,
        [50] = create_jump_action,
        [52] = create_drop_action,
        [54] = create_nothing, /* dr_create_flow_action_pop_vlan */
        [55] = create_table,
        [56] = release, /* dr_destroy_flow_tbl */
        [57] = create_domain,
        [58] = release, /* dr_destroy_domain */
        [59] = succeed, /* dr_sync_domain */
        [62] = query_mlx5_device,
        [63] = succeed, /* dv_set_context_attr */
        [64] = describe_object,
        [66] = create_matcher,
        [68] = create_rule,
        [72] = create_queue_action,
        [73] = create_nothing,     /* dv_create_flow_action_modify_header */
        [80] = create_drop_action, /* dr_create_flow_action_default_miss */
        [81] = destroy_rule,
        [82] = release, /* dv_destroy_flow_matcher */
        [84] = open_device,
        [87] = allocate_uar,
        [88] = release, /* devx_free_uar */
        [89] = command_create,
        [90] = command_destroy,
        [91] = command_query,
        [92] = command_modify,
        [93] = command_general,
        [94] = create_command_channel,
        [95] = destroy_command_channel,
        [97] = unsupported, /* devx_get_async_cmd_comp */
        [98] = register_umem,
        [99] = deregister_umem,
        [102] = unsupported, /* devx_port_query */
        [105] = succeed,     /* devx_query_eqn */
        [106] = create_event_channel,
        [107] = destroy_event_channel,
        [108] = subscribe_to_cq,
        [110] = get_cq_event,
        [111] = succeed, /* dr_reclaim_domain_memory */
        [112] = succeed, /* dr_allow_duplicate_rules */
};

EXPORTED const void *mlx5_glue = table;
