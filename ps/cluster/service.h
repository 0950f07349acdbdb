/* The scheduler at work: a thread that carries its bytes, and another for its disk jobs. */
#ifndef PS_SERVICE_H
#define PS_SERVICE_H

#include "cluster/scheduler.h"

struct ps_service;

/*
 * It takes @listener, which is -1 for a job of one process. A byte in the FIFO @stop_path, if there is one, makes it
 * save and stop the job. @home gets this process's own connection.
 */
int ps_service_start(const struct ps_scheduler_config *config, int listener, const char *stop_path, int *home,
                     struct ps_service **service);
/* Once @home is closed: send the last messages and free it. */
void ps_service_finish(struct ps_service *service);
/* In a forked child: close the descriptors. */
void ps_service_forget(struct ps_service *service);

#endif
