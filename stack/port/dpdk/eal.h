/* DPDK's environment (the EAL), started once in a process by the first engine that needs it, and never stopped. */
#ifndef TILLITE_PORT_DPDK_EAL_H
#define TILLITE_PORT_DPDK_EAL_H

#include <rte_mempool.h>
#include <tillite/settings.h>

enum eal_mode {
	EAL_VIRTUAL, /* Ordinary pages, and no PCI bus: enough for telemetry. */
	EAL_NIC,     /* Hugepages, and PCI devices that are added later. */
	EAL_CUSTOM,  /* What the eal-args setting says. */
};

struct eal_needs {
	enum eal_mode mode;
	uint64_t buffer_bytes;
	int numa_node;
};

/* DPDK's control calls are not thread-safe: hold this around every one, and around all that follows here. */
void eal_lock(void);
void eal_unlock(void);

int eal_start(const struct til_settings *settings, const struct eal_needs *needs);
/* Probe a device, given as DPDK's "name,key=value". */
int eal_add_port(const char *device, uint16_t *port);
/* Take the next unused port of those that eal-args made. @retval -ENODEV There is none. */
int eal_take_port(uint16_t *port);
/* Close the port, which has stopped, and remove its device so that it can be added or taken again. */
void eal_remove_port(uint16_t port);
/* Buffers come back out in the order that keeps them in the cache. @return NULL on failure. */
struct rte_mempool *eal_create_pool(unsigned count, unsigned data_room, int numa_node);

/* The cause of a failed DPDK call: what DPDK last logged as an error, or else the text of @p code. */
const char *eal_reason(int code);

/* Send DPDK's log to tillite's, and keep its errors for eal_reason(). */
void eal_log_divert(void);
/* Drop the errors kept so far. */
void eal_log_forget(void);

#endif
