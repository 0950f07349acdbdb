/* What the files that rebuild a restarted scheduler's state share. recovery.c gives the outline. */
#ifndef PS_SCHEDULER_RECOVERY_H
#define PS_SCHEDULER_RECOVERY_H

#include "cluster/scheduler/internal.h"

/* What a node has said in its REJOIN and its view, until it is a member again. Its hello and START are in the peer. */
struct ps_returner {
	uint32_t rank;
	uint32_t incarnation;
	bool is_heard; /* Its view counts: it came before the state was rebuilt. */
	bool has_welcome;
	bool had_map;
	bool is_done;           /* It has sent VIEW_END. */
	struct ps_bytes tables; /* struct ps_known_table, by id. */
};

/* What the views have said of a worker, besides what is in its slot. */
struct ps_worker_news {
	uint64_t position_age; /* These two are higher for a later one, and 0 if no node has sent one. */
	uint64_t state_age;
	uint32_t hosts_told; /* The servers that know it to have left. */
};

enum ps_recovery_phase {
	PS_RECOVERY_COLLECTING,
	PS_RECOVERY_PREPARING, /* The checkpoint folder is being read, and the scheduler's own process is starting. */
	PS_RECOVERY_DONE
};

/* The views are merged into the scheduler's own map, slots and barriers as they come. This is the rest. */
struct ps_recovery {
	enum ps_recovery_phase phase;
	uint64_t began_ns;
	uint64_t count_at_ns; /* When to count the nodes again, unless there is news. */
	uint64_t read_at_ns;  /* When to try the checkpoint folder next, or TIL_NEVER. */
	bool has_read;
	bool has_news;  /* A view has ended since the nodes were last counted. */
	bool has_rival; /* Workers of another job want this scheduler. */
	bool has_run;   /* Some node had been sent a map. */
	bool has_shape; /* Some node has sent its WELCOME, which is then in @job. */
	bool has_restored_states;
	bool has_opened_sync;
	uint32_t table_limit; /* The ids that workers have been given are below this. */
	uint8_t token[PS_TOKEN_BYTES];
	struct ps_control_welcome job;
	struct ps_host *hosts; /* Those of the newest map. */
	struct ps_worker_news *news;
	struct ps_state *latest_state; /* To share with the next that is equal. */
	struct ps_barrier_counts barriers;
	uint64_t readers_due_ns; /* Readers that are not back by then have gone. */
};

#define PS_FOREACH_RETURNER(peer, scheduler)                                                                           \
	TAILQ_FOREACH (peer, &(scheduler)->peers, link)                                                                \
		if ((peer)->returner && (peer)->returner->is_done && !(peer)->closing && !(peer)->admitted)

/* recovery_views.c */
ps_handler_fn ps_views_receive;
/* Whether the merged views have this very process as a present worker or server. */
bool ps_views_list(const struct ps_scheduler *scheduler, const struct ps_control_peer *peer);
bool ps_views_list_as_left(const struct ps_scheduler *scheduler, const struct ps_control_peer *peer);

/* recovery_rebuild.c */
void ps_rebuild(struct ps_scheduler *scheduler);
/* Take back, or refuse, a node that the rebuilt job has not waited for. */
void ps_rebuild_admit_late(struct ps_scheduler *scheduler, struct ps_control_peer *peer);

/* recovery_tables.c: call it when the hosts are members again. */
int ps_rebuild_tables(struct ps_scheduler *scheduler);

#endif
