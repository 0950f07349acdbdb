/* What the variables of ps-lite's scripts, torchrun, Open MPI, MPICH and Slurm say about the job. */
#ifndef PS_LAUNCHER_H
#define PS_LAUNCHER_H

#include <tillite/ps.h>

/* Fill in whichever of `scheduler`, `workers`, `servers` and `rank` the user has not set, for a process with @roles. */
int ps_launcher_apply(struct til_settings *settings, unsigned roles);

#endif
