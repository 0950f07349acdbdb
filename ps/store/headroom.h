/* How much more memory this process can touch before the kernel kills it, which mmap() does not tell. */
#ifndef PS_HEADROOM_H
#define PS_HEADROOM_H

#include <stdint.h>

/* Where /proc and /sys are. Tests point it at a copy. */
extern const char *ps_system_root;

/* The least that the machine and the process's control groups have free, less a reserve. It reads a few files. */
uint64_t ps_memory_headroom(void);

#endif
