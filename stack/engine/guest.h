/* Being a good guest in another's process: descriptors that a forked child drops. */
#ifndef TILLITE_ENGINE_GUEST_H
#define TILLITE_ENGINE_GUEST_H

#include <pthread.h>
#include <stddef.h>

/* Install the fork handlers, as every call below does. */
void guest_watch_forks(void);
/* As socket() and accept(), but non-blocking and closed in any child, whose copy would hide this process's death. */
int guest_socket(int family, int type, int protocol);
int guest_accept(int listener);
/* Have children close @p fd too, which may be negative. @return @p fd. */
int guest_adopt(int fd);
void guest_disown(int fd);
/* Close *@p fd, unless it is negative, and make it so. */
void guest_close(int *fd);

/* A sealed memory file of @p size bytes. @return Its descriptor, or a negative errno with a sentence. */
int guest_memory_create(const char *name, size_t size);
/* Map all of a memory file, which must have @p size bytes. @return NULL with a sentence. */
void *guest_memory_map(int fd, size_t size);

#endif
