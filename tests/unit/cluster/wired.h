/*
 * Real members and a real scheduler, joined by wires that the test's thread pumps in a seeded order, a piece of a
 * message at a time. The nodes have no data path and the disk is in memory; both only record what they are asked.
 */
#ifndef CLUSTER_WIRED_H
#define CLUSTER_WIRED_H

#include "cluster/member/core.h"
#include "rig.h"

enum {
	WIRED_PROCESSES = 16,
	WIRED_TABLES = 8,
	WIRED_RANKS = 4
};

struct process {
	struct ps_member *member; /* NULL once it has closed or was killed. */
	struct ps_control_peer *peer;
	unsigned roles;
	bool has_begun; /* It has said START. */
	bool is_cut_off;
	bool is_in_use;
	bool has_finished[WIRED_RANKS]; /* That worker has told this server so. */
	bool stalls;                    /* Its background thread does nothing. */
	/* Runs whenever the process has started, and returns whether it has done anything. May be NULL. */
	bool (*program)(struct process *process);
	unsigned line; /* The program's. */
	bool is_asking;
	struct ps_control_request request;

	/* What its events have told it. */
	char why[TIL_ERROR_MAX];
	bool has_ended;
	bool is_held;
	uint64_t step; /* Also its position and its state. */
	struct ps_partition_map *map;
	char tables[WIRED_TABLES][TIL_PS_NAME_MAX];
	bool restored[WIRED_TABLES];
	bool dropped[WIRED_TABLES];
	bool is_present[2 * WIRED_RANKS]; /* Workers, and then readers. */
	uint32_t incarnations[2 * WIRED_RANKS];
};

/* The newest checkpoint. */
struct wired_disk {
	uint64_t number;
	uint64_t positions[WIRED_RANKS]; /* 0 for none. */
	uint64_t states[WIRED_RANKS];
	const char *tables[WIRED_TABLES];
	int status; /* Of reading it. */
};

struct wired {
	struct ps_scheduler_config config;
	struct ps_scheduler *scheduler; /* NULL while it is dead. */
	struct process own;             /* The scheduler's process. */
	struct process processes[WIRED_PROCESSES];
	unsigned count;
	struct wired_disk disk;
	struct ps_disk_job *disk_job;
	uint64_t now_ns;
	uint64_t random;
	unsigned moves;
};

extern struct wired wired;

/* The settings of a job with replicas. */
struct ps_scheduler_config wired_config(uint32_t workers, uint32_t servers);
void wired_open(const struct ps_scheduler_config *config, unsigned seed);
void wired_close(void);
void wired_start_scheduler(void);
/* What it has not yet sent or read is lost. */
void wired_kill_scheduler(void);
struct process *wired_add(unsigned roles, uint32_t rank);
/* Add the configured servers and then the workers, and run until all have started. */
void wired_form(void);
struct process *wired_server(uint32_t rank);
struct process *wired_worker(uint32_t rank);
void wired_kill(struct process *process);
/* Say goodbye, and close. */
void wired_exit(struct process *process);

/* Make one move or, if nothing can happen, let time pass up to @until_ns. */
void wired_move(uint64_t until_ns);
void wired_wait(uint64_t ns);
/* Run until the process's request has a result. */
int wired_finish(struct process *process);
/* The worker gives its step as its state and position. */
void wired_report(struct process *worker);

#endif
