/* For atomics that are hints or statistics, and order no other memory. */
#ifndef TILLITE_BASE_RELAXED_H
#define TILLITE_BASE_RELAXED_H

#include <stdatomic.h>

#define PEEK(atomic) atomic_load_explicit(&(atomic), memory_order_relaxed)
#define POKE(atomic, value) atomic_store_explicit(&(atomic), value, memory_order_relaxed)

#endif
