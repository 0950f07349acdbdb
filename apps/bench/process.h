/* The processes that a node starts or watches. A failure ends the node, through node_die(). */
#ifndef BENCH_PROCESS_H
#define BENCH_PROCESS_H

#include <sys/types.h>
#include <tillite/attach.h>

/* The path of a program or script that comes with tillite-bench. Release it with free(). */
char *helper_path(const char *name);
/* As fork(). The child gets @death_signal when the calling thread ends. */
pid_t process_fork(int death_signal);
/* Replace this process with the program that comes with tillite-bench and is named in @argv[0]. */
_Noreturn void process_exec(const char *const *argv);
/* Replace this worker with python_node.py. */
_Noreturn void process_exec_python(void);
/* Wait for a child, which must succeed. */
void process_reap(pid_t pid, const char *name);

/* A size in /proc/PID/status. */
double process_bytes(pid_t pid, const char *field);
/* Resident bytes, leaving out mapped files. */
double process_memory(pid_t pid);
double process_cpu_ns(pid_t pid);
/* Where a process of tillite gives its metrics. */
struct til_process process_find(pid_t pid);

struct figure_total {
	unsigned count;
	double sum;     /* Of a latency, all its nanoseconds. */
	unsigned equal; /* How many have the value that was asked about. */
};

/* Add up the process's figures of one name, whatever their labels. */
struct figure_total process_figure(pid_t pid, const char *name, double value);

#endif
