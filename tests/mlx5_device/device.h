/*
 * A software ConnectX for DPDK's unmodified mlx5 driver. docs/mlx5-device.md says what it models.
 *
 * The driver's threads make and destroy objects through the functions that glue.c lists. One thread for each open
 * device does the card's work. The device's lock covers all its objects; the rings are shared without it, as on a card.
 */
#pragma once

#include "registers.h"

#include <infiniband/mlx5dv.h>
#include <net/if.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>
#include <sys/uio.h>

#define EXPORTED __attribute__((visibility("default")))
#define REG(device, name) ((device)->registers[REG_##name].value)

enum {
	MAX_PORTS = 2,
	BURST = 32,
	/* The part of a flow rule that describes the outer Ethernet, IP and UDP headers. */
	HEADER_FIELD_BYTES = 64
};

enum object_type {
	OBJECT_PLAIN, /* Only its number matters. */
	OBJECT_REGION,
	OBJECT_UMEM,
	OBJECT_CQ,
	OBJECT_SQ,
	OBJECT_RQ,
	OBJECT_RQT,
	OBJECT_TIR,
	OBJECT_TIS,
	OBJECT_RULE
};

/* The firmware's numbers. */
enum queue_state {
	QUEUE_RESET = 0,
	QUEUE_READY = 1,
	QUEUE_ERROR = 3
};

/* The first member of everything that a device keeps. Numbers are never reused, so that a stale one is caught. */
struct object {
	struct object *next;
	struct device *device;
	enum object_type type;
	uint32_t number;
	/* Of an RQT, its RQ; of a TIR, its RQT; of a TIS, its port from 1; of an SQ or RQ, its CQ. */
	uint32_t target;
};

struct ring {
	uint8_t *entries;
	uint32_t size;
	_Atomic uint32_t *doorbell_record; /* Two big-endian words. */
};

struct event_channel {
	struct mlx5dv_devx_event_channel public;
	struct device *device;
	uint64_t cookie;
};

struct cq {
	struct object object;
	struct ring ring;
	uint32_t produced;
	bool compresses;
	int event_fd; /* -1 unless subscribed. */
	uint32_t events;
	bool armed;
	uint32_t armed_at;
};

/* A send or receive queue. */
struct wq {
	struct object object;
	struct ring ring;
	enum queue_state state;
	uint16_t posted;
	uint16_t consumed;
	unsigned port;    /* Sending: the preferred one. */
	unsigned ordinal; /* Receiving: which rx_queue register counts it. */
	bool strips_vlan;
};

/* A physical port: a packet socket on a veth. */
struct port {
	char name[IF_NAMESIZE];
	int fd;
	unsigned mtu;
	bool has_carrier;
	uint8_t *slots;
	unsigned slot_size;
	unsigned next_slot;
};

/* A received frame, whose VLAN tag the kernel has taken out. */
struct frame {
	const uint8_t *data;
	uint32_t length;
	bool is_tagged;
	uint16_t tag;
};

struct device {
	struct ibv_context context;
	struct ibv_device identity;
	struct device_register *registers;
	pthread_mutex_t lock;
	pthread_t thread;
	pid_t process;
	LIST_ENTRY(device) link;
	atomic_bool is_closing;
	atomic_bool is_removed;
	struct object *objects;
	uint32_t last_number;
	struct port ports[MAX_PORTS];
	unsigned port_count;
};

static inline struct device *device_of(struct ibv_context *context)
{
	return (struct device *)context;
}

/* The driver drops frames by steering them to a queue of one descriptor, which it never posts. */
static inline bool is_drop_queue(const struct wq *rq)
{
	return rq->ring.size == 1;
}

/** Count one off a register such as fail_sends. @return Whether it was above zero. */
static inline bool take_one(_Atomic uint64_t *count)
{
	return *count && (*count)--;
}

/* context.c: devices, their objects and their threads. */
void *object_create(struct device *device, enum object_type type, size_t size);
void *object_find(const struct device *device, enum object_type type, uint32_t number);
void object_destroy(struct object *object);
__attribute__((format(printf, 2, 3))) void report_violation(struct device *device, const char *format, ...);
struct ibv_device **list_devices(int *count);
struct ibv_context *open_device(struct ibv_device *identity);
int close_device(struct ibv_context *context);
int get_async_event(struct ibv_context *context, struct ibv_async_event *event);

/* kernel.c */
/** @return How many interfaces the RDMA device has: two if it is a bond, and none if it does not exist. */
unsigned sysfs_interfaces(const char *device_name, char names[MAX_PORTS][IF_NAMESIZE]);

/* memory.c */
struct ibv_mr *register_region(struct ibv_pd *pd, void *address, size_t length, int access);
int deregister_region(struct ibv_mr *mr);
struct mlx5dv_devx_umem *register_umem(struct ibv_context *context, void *address, size_t length, uint32_t access);
int deregister_umem(struct mlx5dv_devx_umem *umem);
/** @return The bytes that a descriptor's segment names, or NULL after reporting a bad key or range. */
void *region_resolve(struct device *device, const struct mlx5_wqe_data_seg *segment);
/** @return NULL after reporting a bad number or range. */
void *umem_resolve(struct device *device, uint32_t number, uint64_t offset, uint64_t length);

/* commands.c: the firmware. */
int command_general(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size);
struct object *command_create(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size);
int command_modify(struct object *object, const void *in, size_t in_size, void *out, size_t out_size);
int command_query(struct object *object, const void *in, size_t in_size, void *out, size_t out_size);
int command_destroy(struct object *object);

/* steering.c */
struct flow_domain *create_domain(struct ibv_context *context, enum mlx5dv_dr_domain_type type);
struct flow_table *create_table(const struct flow_domain *domain, uint32_t level);
struct flow_matcher *create_matcher(struct ibv_context *context, const struct mlx5dv_flow_matcher_attr *attributes,
                                    const struct flow_table *table);
struct flow_action *create_queue_action(const struct object *tir);
struct flow_action *create_jump_action(const struct flow_table *table);
struct flow_action *create_drop_action(void);
struct object *create_rule(const struct flow_matcher *matcher, const struct mlx5dv_flow_match_parameters *value,
                           size_t action_count, struct flow_action *actions[]);
int destroy_rule(struct object *rule);
/** @return The receive queue that the rules choose, or NULL. */
struct wq *steer(struct device *device, const struct frame *frame);

/* completions.c */
/** Report @p count completions of one queue, compressing them if the CQ allows it. */
void cq_complete(struct cq *cq, const struct mlx5_cqe64 *cqes, unsigned count);
struct mlx5_cqe64 cq_error(const struct wq *wq, uint8_t opcode, uint8_t syndrome);
void cq_interrupt_if_armed(struct cq *cq);
struct event_channel *create_event_channel(struct ibv_context *context, int flags);
void destroy_event_channel(struct event_channel *channel);
int subscribe_to_cq(struct event_channel *channel, struct cq *cq, uint16_t size, uint16_t events[], uint64_t cookie);
ssize_t get_cq_event(struct event_channel *channel, struct mlx5dv_devx_async_event_hdr *event, size_t size);

/* send.c and receive.c. Each does a bounded amount, and returns how many descriptors or frames that was. */
unsigned send_burst(struct wq *sq);
unsigned receive_burst(struct device *device, struct port *port);

/* ports.c */
/** @return 0, or -1 with errno set. Either way, close the port afterwards. */
int port_open(struct port *port, const char *name);
void port_close(struct port *port);
void port_check_carrier(struct port *port);
bool port_send(struct port *port, struct iovec *parts, unsigned count);
/** Lend the next frame until port_release(). Its data is NULL if it was too long. @return Whether there is one. */
bool port_peek(struct port *port, struct frame *frame);
void port_release(struct port *port);
