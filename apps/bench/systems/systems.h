#ifndef BENCH_SYSTEMS_H
#define BENCH_SYSTEMS_H

#include "node.h"

extern const struct system tillite_system, single_system, python_system, fused_system;
extern const struct system zeromq_system, tcp_system, link_system, packed_link_system, udp_link_system, jitter_system;
extern const struct system gloo_system, mpi_system, mpi_shm_system;
extern const struct system reader_system, redis_system;

/* The worker's handle, for the cases that only tillite runs. */
struct til_ps *tillite_handle(void);
/* End the job, and join the one that the server then resumes from its checkpoint. The case must say `resumes`. */
void tillite_resume(void);

#endif
