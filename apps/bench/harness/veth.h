/* Two network namespaces of this run's own, joined by a veth pair. */
#ifndef BENCH_VETH_H
#define BENCH_VETH_H

#include <stdbool.h>

#define VETH_INTERFACE "bench0"
#define VETH_SERVER_IP "192.0.2.1"
#define VETH_WORKER_IP "192.0.2.2"

/* Fails with -EPERM where namespaces cannot be made. */
int veth_create(void);
void veth_destroy(void);
const char *veth_namespace(bool of_server);

#endif
