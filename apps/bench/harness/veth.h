/* Two network namespaces of this run's own, joined by a veth pair. An ordinary user gets them in a user namespace. */
#ifndef BENCH_VETH_H
#define BENCH_VETH_H

#include <stdbool.h>

#define VETH_INTERFACE "bench0"
#define VETH_SERVER_IP "192.0.2.1"
#define VETH_WORKER_IP "192.0.2.2"

/* Fails with -EPERM where namespaces cannot be made. */
int veth_create(unsigned mtu);
void veth_destroy(void);
/* Move this process, which must have one thread, to one end. It also gets mounts of its own. */
int veth_enter(bool server_end);

#endif
