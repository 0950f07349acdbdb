/* The firmware's (DevX) commands. Each field is read in one place, where its variable or comment names it. */
#include "device.h"
#include "fields.h"

#include <errno.h>

enum opcode {
	QUERY_HCA_CAP = 0x100,
	CREATE_CQ = 0x400,
	ALLOC_Q_COUNTER = 0x771,
	QUERY_Q_COUNTER = 0x773,
	ALLOC_TRANSPORT_DOMAIN = 0x816,
	QUERY_LAG = 0x842,
	CREATE_TIR = 0x900,
	CREATE_SQ = 0x904,
	MODIFY_SQ = 0x905,
	CREATE_RQ = 0x908,
	MODIFY_RQ = 0x909,
	CREATE_TIS = 0x912,
	CREATE_RQT = 0x916
};

/* Where the parts of a command start, in bytes. */
enum {
	CAPABILITIES_AT = 0x10,
	CQ_CONTEXT_AT = 0x10,
	CONTEXT_AT = 0x20,
	WQ_AT = CONTEXT_AT + 0x30
};

static enum opcode opcode_of(const void *in)
{
	return (enum opcode)field_get(in, 0, 16);
}

static int refuse(int error)
{
	return errno = error;
}

static void describe_capabilities(const struct device *device, unsigned group, uint8_t *capabilities)
{
	enum {
		GENERAL,
		ETHERNET_OFFLOADS
	};

	if (group == GENERAL) {
		field_set(capabilities, 0x21c, 1, 1);                  /* eth_net_offloads */
		field_set(capabilities, 0x27c, 4, device->port_count); /* num_lag_ports */
		field_set(capabilities, 0x3db, 5, 15);                 /* log_max_wq_sz */
		field_set(capabilities, 0x5bf, 1, 1);                  /* cqe_compression */
	} else if (group == ETHERNET_OFFLOADS) {
		field_set(capabilities, 0x12, 2, 2); /* wqe_inline_mode: none is required */
	}
}

int command_general(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size)
{
	struct device *device = device_of(context);

	(void)in_size;
	if (device->is_removed)
		return refuse(EIO);
	memset(out, 0, out_size);
	switch (opcode_of(in)) {
	case QUERY_HCA_CAP:
		describe_capabilities(device, (unsigned)field_get(in, 0x30, 15), (uint8_t *)out + CAPABILITIES_AT);
		return 0;
	case QUERY_LAG:
		/* The port selection mode stays 0, in which each send queue has its own port. */
		field_set(out, 0x7c, 4, 1); /* tx_remap_affinity_1 */
		field_set(out, 0x74, 4, 2); /* tx_remap_affinity_2 */
		return 0;
	default:
		return refuse(EOPNOTSUPP);
	}
}

static struct object *create_referrer(struct device *device, enum object_type type, size_t size,
                                      enum object_type target_type, uint32_t target)
{
	if (!object_find(device, target_type, target)) {
		report_violation(device, "a new object refers to object %u, which is gone or of another type", target);
		return NULL;
	}

	struct object *object = object_create(device, type, size);

	object->target = target;
	return object;
}

static struct object *create_cq(struct device *device, const uint8_t *in)
{
	const uint8_t *context = in + CQ_CONTEXT_AT;
	uint32_t ring_umem = field_get(in, 0x2c0, 32), record_umem = field_get(context, 0x20, 32);
	struct ring ring = {.size = 1u << field_get(context, 0x63, 5)};

	ring.entries = umem_resolve(device, ring_umem, field_get(in, 0x280, 64), ring.size * sizeof(struct mlx5_cqe64));
	ring.doorbell_record = umem_resolve(device, record_umem, field_get(context, 0x1c0, 64), 8);
	if (!ring.entries || !ring.doorbell_record)
		return NULL;

	struct cq *cq = object_create(device, OBJECT_CQ, sizeof(*cq));

	cq->ring = ring;
	cq->compresses = field_get(context, 0x11, 1);
	cq->event_fd = -1;
	return &cq->object;
}

static struct wq *create_wq(struct device *device, enum object_type type, const uint8_t *in, unsigned stride)
{
	const uint8_t *context = in + WQ_AT;
	uint32_t ring_umem = field_get(context, 0x160, 32), record_umem = field_get(context, 0x140, 32);
	uint32_t cq = field_get(in + CONTEXT_AT, 0x48, 24);
	struct ring ring = {.size = 1u << field_get(context, 0x11b, 5)};

	if (1u << field_get(context, 0x10c, 4) != stride) {
		report_violation(device, "scattered and multi-packet receives are not modelled");
		return NULL;
	}
	ring.entries = umem_resolve(device, ring_umem, field_get(context, 0x180, 64), (uint64_t)ring.size * stride);
	ring.doorbell_record = umem_resolve(device, record_umem, field_get(context, 0x80, 64), 8);
	if (!ring.entries || !ring.doorbell_record)
		return NULL;

	struct wq *wq = (struct wq *)create_referrer(device, type, sizeof(*wq), OBJECT_CQ, cq);

	if (wq)
		wq->ring = ring;
	return wq;
}

static struct object *create_sq(struct device *device, const uint8_t *in)
{
	const struct object *tis = object_find(device, OBJECT_TIS, field_get(in + CONTEXT_AT, 0x168, 24));
	struct wq *sq = tis ? create_wq(device, OBJECT_SQ, in, MLX5_SEND_WQE_BB) : NULL;

	if (sq && tis->target)
		sq->port = (tis->target - 1) % device->port_count;
	return (struct object *)sq;
}

static struct object *create_rq(struct device *device, const uint8_t *in)
{
	struct wq *rq = create_wq(device, OBJECT_RQ, in, sizeof(struct mlx5_wqe_data_seg));

	if (!rq)
		return NULL;
	rq->strips_vlan = !field_get(in + CONTEXT_AT, 0x3, 1);
	for (const struct object *older = rq->object.next; older; older = older->next)
		rq->ordinal += older->type == OBJECT_RQ && !is_drop_queue((const struct wq *)older);
	return &rq->object;
}

static struct object *create_rqt(struct device *device, const uint8_t *context)
{
	unsigned count = field_get(context, 0xd0, 16);
	uint32_t rq = field_get(context, 0x780, 32);

	for (unsigned i = 1; i < count; i++) {
		if (field_get(context, 0x780 + 32 * i, 32) != rq) {
			report_violation(device, "RSS over several queues is not modelled");
			return NULL;
		}
	}
	return create_referrer(device, OBJECT_RQT, sizeof(struct object), OBJECT_RQ, rq);
}

static struct object *create(struct device *device, const uint8_t *in)
{
	const uint8_t *context = in + CONTEXT_AT;
	struct object *tis;

	switch (opcode_of(in)) {
	case ALLOC_Q_COUNTER:
	case ALLOC_TRANSPORT_DOMAIN:
		return object_create(device, OBJECT_PLAIN, sizeof(struct object));
	case CREATE_CQ:
		return create_cq(device, in);
	case CREATE_SQ:
		return create_sq(device, in);
	case CREATE_RQ:
		return create_rq(device, in);
	case CREATE_RQT:
		return create_rqt(device, context);
	case CREATE_TIR:
		return create_referrer(device, OBJECT_TIR, sizeof(*tis), OBJECT_RQT, field_get(context, 0x108, 24));
	case CREATE_TIS:
		tis = object_create(device, OBJECT_TIS, sizeof(*tis));
		tis->target = field_get(context, 0x4, 4); /* lag_tx_port_affinity */
		return tis;
	default:
		return NULL;
	}
}

struct object *command_create(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size)
{
	struct device *device = device_of(context);

	(void)in_size;
	memset(out, 0, out_size);
	pthread_mutex_lock(&device->lock);

	struct object *object = device->is_removed ? NULL : create(device, in);

	pthread_mutex_unlock(&device->lock);
	if (object)
		field_set(out, 0x48, 24, object->number);
	else
		errno = device->is_removed ? EIO : EINVAL;
	return object;
}

int command_modify(struct object *object, const void *in, size_t in_size, void *out, size_t out_size)
{
	struct wq *wq = (struct wq *)object;

	(void)in_size;
	memset(out, 0, out_size);
	if (object->device->is_removed)
		return refuse(EIO);
	if (opcode_of(in) != MODIFY_SQ && opcode_of(in) != MODIFY_RQ)
		return refuse(EOPNOTSUPP);
	pthread_mutex_lock(&object->device->lock);
	wq->state = (enum queue_state)field_get((const uint8_t *)in + CONTEXT_AT, 0x8, 4);
	if (wq->state == QUEUE_RESET) {
		wq->posted = wq->consumed = 0;
		/* A card reads this record only after a doorbell, so the driver leaves the old count in it. */
		if (object->type == OBJECT_SQ)
			wq->ring.doorbell_record[MLX5_SND_DBR] = 0;
	}
	pthread_mutex_unlock(&object->device->lock);
	return 0;
}

int command_query(struct object *object, const void *in, size_t in_size, void *out, size_t out_size)
{
	(void)in_size;
	memset(out, 0, out_size);
	if (object->device->is_removed)
		return refuse(EIO);
	if (opcode_of(in) != QUERY_Q_COUNTER)
		return refuse(EOPNOTSUPP);
	field_set(out, 0x180, 32, REG(object->device, rx_out_of_buffer));
	return 0;
}

int command_destroy(struct object *object)
{
	struct device *device = object->device;

	pthread_mutex_lock(&device->lock);
	object_destroy(object);
	pthread_mutex_unlock(&device->lock);
	return 0;
}
