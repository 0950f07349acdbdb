/* DPDK's log, which would otherwise go to standard output and syslog. */
#ifndef TILLITE_ENGINE_EAL_LOG_H
#define TILLITE_ENGINE_EAL_LOG_H

/* From now on its lines are tillite's debug lines, and its errors are kept for eal_reason(). */
void eal_log_divert(void);
void eal_log_forget(void);

#endif
