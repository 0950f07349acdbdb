/* Memory that the devices read by DMA where it lies. The ports of one engine share one table of such regions. */
#ifndef TILLITE_PORT_DPDK_ZERO_COPY_H
#define TILLITE_PORT_DPDK_ZERO_COPY_H

#include "port/dpdk/port.h"

/* Give @p port the table of @p first, the first port that was opened with it, which may be itself. */
int zero_copy_join(struct dpdk_port *port, const struct dpdk_port *first);
/* Under eal_lock(), once the port has stopped. Ports leave last first; the first one's owner then frees the table. */
void zero_copy_leave(struct dpdk_port *port);

/* Make @p head, which holds the headers of @p frame and its ICRC, into the whole frame. */
void zero_copy_chain(const struct port_queue *queue, struct rte_mbuf *head, const struct til_frame *frame);

/* On the control thread: unmap what the devices have finished with, and map what waited for that. */
void zero_copy_service(struct dpdk_port *port);

/* These are members of struct port_ops. */
bool zero_copy_reads_in_place(void *queue, const void *payload, size_t length);
int zero_copy_register(struct port *port, const void *address, size_t length);
void zero_copy_deregister(struct port *port, const void *address);

#endif
