/* Runs a node with no capabilities, and as `nobody` if root started the benchmark. */
#ifndef BENCH_UNPRIVILEGED_H
#define BENCH_UNPRIVILEGED_H

/* In the harness: give the file at @path to the user that the nodes will be. */
int unprivileged_give(const char *path);
/*
 * In a new process, after veth_enter() and before it runs *@program. If `nobody` cannot reach that, as under /root, its
 * tree is mounted in @folder for this process alone, and *@program is changed to match.
 */
int unprivileged_become(const char *folder, char **program);

#endif
