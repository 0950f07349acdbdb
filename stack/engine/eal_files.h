/*
 * The descriptors of DPDK's memory and devices. A forked child must drop them too, or a device would keep its queues
 * and flow rules after the parent has died. Call both under eal_lock(), around whatever opens or closes some.
 */
#ifndef TILLITE_ENGINE_EAL_FILES_H
#define TILLITE_ENGINE_EAL_FILES_H

void eal_files_before(void);
void eal_files_after(void);

#endif
