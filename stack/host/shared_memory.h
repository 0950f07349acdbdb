/* Memory that processes share by passing a descriptor. No file names it, so none is left behind. */
#ifndef TILLITE_HOST_SHARED_MEMORY_H
#define TILLITE_HOST_SHARED_MEMORY_H

#include <stddef.h>

/* Its size is sealed, so a peer cannot cause SIGBUS by shrinking it. @return A descriptor, or a negative errno. */
int shared_memory_create(const char *name, size_t size);
/* Map all of @p fd, which must have @p size bytes. @return NULL on failure; til_last_error() says why. */
void *shared_memory_map(int fd, size_t size);

#endif
