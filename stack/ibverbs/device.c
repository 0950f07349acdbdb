/* The device tillite0 in the list of devices, its contexts, and their asynchronous events. */
#include "layer.h"

#include <dlfcn.h>
#include <endian.h>
#include <limits.h>
#include <stdio.h>

enum {
	/* A locally administered OUI. Programs take 0 for a fault, and a vendor's number for that vendor's card. */
	VENDOR_ID = 0x02746c,
	MAX_OBJECTS = 1 << 17,
	/* 4.096 us times 2 to this power: about as long as the progress thread may stay on standby. */
	ACK_DELAY = 12,
};

/* Vendors' libraries recognise their own devices by a pointer that follows the public struct. */
static struct {
	struct ibv_device ibv;
	void *zeros[32];
} device = {{
        .node_type = IBV_NODE_CA,
        .transport_type = IBV_TRANSPORT_IB,
        .name = "tillite0",
        .dev_name = "tillite0",
        .dev_path = "/sys/class/infiniband_verbs/tillite0",
        .ibdev_path = "/sys/class/infiniband/tillite0",
}};

struct ibv_device *const tillite_device = &device.ibv;

struct device_list {
	struct ibv_device **system; /* NULL if the kernel has no RDMA support. */
	struct ibv_device *devices[];
};

void *system_function(const char *name)
{
	static void *_Atomic library;

	if (!library)
		library = dlopen(SYSTEM_IBVERBS, RTLD_LAZY | RTLD_NOLOAD);
	return dlsym(library, name);
}

struct ibv_device **ibv_get_device_list(int *count)
{
	int system_count = 0, used = 0;
	struct ibv_device **system = SYSTEM(ibv_get_device_list)(&system_count);
	struct device_list *list = calloc(1, sizeof(*list) + ((size_t)system_count + 2) * sizeof(void *));

	if (!list) {
		if (system)
			SYSTEM(ibv_free_device_list)(system);
		return refuse(ENOMEM);
	}
	list->system = system;
	/* It comes first, which makes it most programs' default. DPDK, under the engine, wants only real ones. */
	if (!endpoint_is_opening())
		list->devices[used++] = tillite_device;
	for (int i = 0; system && i < system_count; i++)
		list->devices[used++] = system[i];
	if (count)
		*count = used;
	return list->devices;
}

void ibv_free_device_list(struct ibv_device **devices)
{
	if (!devices)
		return;
	struct device_list *list = (void *)((char *)devices - offsetof(struct device_list, devices));

	if (list->system)
		SYSTEM(ibv_free_device_list)(list->system);
	free(list);
}

/* Made from the address, since interfaces such as lo have no MAC address to tell hosts apart. */
__be64 ibv_get_device_guid(struct ibv_device *which)
{
	if (which != tillite_device)
		return SYSTEM(ibv_get_device_guid)(which);
	const struct til_interface *interface = til_ibv_interface();
	uint64_t low = 0;

	if (interface)
		memcpy(&low, interface->address.ip + sizeof(low), sizeof(low));
	return htobe64((uint64_t)VENDOR_ID << 40 | (be64toh(low) & ((UINT64_C(1) << 40) - 1)));
}

/* The kernel does not know the device, and -1 is the documented answer for that. */
int ibv_get_device_index(struct ibv_device *which)
{
	return which == tillite_device ? -1 : SYSTEM(ibv_get_device_index)(which);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	if (is_foreign(context))
		return SYSTEM(ibv_query_device)(context, attributes);
	*attributes = (struct ibv_device_attr){
	        .node_guid = ibv_get_device_guid(tillite_device),
	        .sys_image_guid = ibv_get_device_guid(tillite_device),
	        .max_mr_size = UINT64_MAX,
	        .page_size_cap = ~UINT64_C(0xfff),
	        .vendor_id = VENDOR_ID,
	        .vendor_part_id = 1,
	        .max_qp = MAX_OBJECTS,
	        .max_qp_wr = MAX_QUEUE_DEPTH,
	        .device_cap_flags =
	                IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN,
	        .max_sge = TIL_MAX_SGE,
	        .max_sge_rd = TIL_MAX_SGE,
	        .max_cq = MAX_OBJECTS,
	        .max_cqe = MAX_CQ_DEPTH,
	        .max_mr = 1 << 24,
	        .max_pd = MAX_OBJECTS,
	        .max_qp_rd_atom = TIL_MAX_RD_ATOMIC,
	        .max_res_rd_atom = TIL_MAX_RD_ATOMIC * MAX_OBJECTS,
	        .max_qp_init_rd_atom = TIL_MAX_RD_ATOMIC,
	        .atomic_cap = IBV_ATOMIC_HCA,
	        .max_ah = INT_MAX,
	        .max_srq = MAX_OBJECTS,
	        .max_srq_wr = MAX_QUEUE_DEPTH,
	        .max_srq_sge = TIL_MAX_SGE,
	        .max_pkeys = 1,
	        .local_ca_ack_delay = ACK_DELAY,
	        .phys_port_cnt = 1,
	};
	snprintf(attributes->fw_ver, sizeof(attributes->fw_ver), "%s", til_version());
	return 0;
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attributes, size_t size)
{
	struct ibv_device_attr_ex known = {.phys_port_cnt_ex = 1};

	if (input && input->comp_mask)
		return EINVAL;
	ibv_query_device(context, &known.orig_attr);
	known.device_cap_flags_ex = known.orig_attr.device_cap_flags;
	memset(attributes, 0, size);
	memcpy(attributes, &known, til_min(size, sizeof(known)));
	return 0;
}

/* The inline functions of <infiniband/verbs.h> call through these tables, and give EOPNOTSUPP for a null entry. */
struct ibv_context *ibv_open_device(struct ibv_device *which)
{
	if (which != tillite_device)
		return SYSTEM(ibv_open_device)(which);
	if (!til_ibv_interface())
		return NULL;
	struct context *context = calloc(1, sizeof(*context));
	int error = context ? til_ibv_events_open(&context->events) : ENOMEM;

	if (error) {
		free(context);
		return refuse(error);
	}
	context->verbs = (struct verbs_context){
	        .query_port = query_port,
	        .query_device_ex = query_device_ex,
	        .create_cq_ex = create_cq_ex,
	        .create_qp_ex = create_qp_ex,
	        .create_srq_ex = create_srq_ex,
	        .sz = sizeof(context->verbs),
	};
	context->verbs.context = (struct ibv_context){
	        .device = tillite_device,
	        .ops.poll_cq = poll_cq,
	        .ops.req_notify_cq = req_notify_cq,
	        .ops.post_send = post_send,
	        .ops.post_recv = post_recv,
	        .ops.post_srq_recv = post_srq_recv,
	        .cmd_fd = context->events.fd, /* There are no commands, but programs duplicate it. */
	        .async_fd = context->events.fd,
	        .num_comp_vectors = 1,
	        .mutex = PTHREAD_MUTEX_INITIALIZER,
	        .abi_compat = __VERBS_ABI_IS_EXTENDED,
	};
	context->users = 1;
	return &context->verbs.context;
}

void context_release(struct ibv_context *ibv)
{
	struct context *context = context_of(ibv);

	if (--context->users)
		return;
	til_ibv_events_close(&context->events);
	free(context);
}

int ibv_close_device(struct ibv_context *context)
{
	if (is_foreign(context))
		return SYSTEM(ibv_close_device)(context);
	context_release(context);
	return 0;
}

/* The system's ibv_ack_async_event() and ibv_ack_cq_events() use only the public structs, so they serve as they are. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *taken)
{
	if (is_foreign(context))
		return SYSTEM(ibv_get_async_event)(context, taken);
	const struct til_ibv_event *event = til_ibv_events_take(async_events(context));

	if (!event)
		return -1;
	*taken = (struct ibv_async_event){.element.qp = event->object, .event_type = (enum ibv_event_type)event->type};
	return 0;
}
