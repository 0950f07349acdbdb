/*
 * Descriptors that a forked child closes at once. An application may fork without exec, as data loaders do, and the
 * child's copy of a socket would keep it open, and so hide this process's death from its peers.
 */
#ifndef TILLITE_HOST_DESCRIPTORS_H
#define TILLITE_HOST_DESCRIPTORS_H

/* As socket() and accept(), but non-blocking, and closed on fork and exec. */
int fd_socket(int family, int type, int protocol);
int fd_accept(int listener);
/* Have forked children close @p fd too, unless it is negative. @return @p fd. */
int close_on_fork(int fd);
/* Close a descriptor from one of the calls above, unless it is negative, and set it to -1. */
void fd_close(int *fd);

#endif
