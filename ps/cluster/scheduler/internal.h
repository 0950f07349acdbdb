/* The functions that the files of this folder share. */
#ifndef PS_SCHEDULER_INTERNAL_H
#define PS_SCHEDULER_INTERNAL_H

#include "cluster/scheduler/state.h"
#include <assert.h>

/* A handler returns false if the message breaks the protocol. */
typedef bool ps_handler_fn(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                           const struct ps_message *message);

/* scheduler.c */
void ps_scheduler_fail(struct ps_scheduler *scheduler, int status, const char *format, ...) TIL_PRINTF(3, 4);
/* Remove a node from the job and tell it why, in case it is still listening. @how is as for ps_presence_gone(). */
void ps_scheduler_disconnect(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how);
void ps_scheduler_broadcast(struct ps_scheduler *scheduler, const struct ps_message *message);
void ps_control_peer_reply(struct ps_control_peer *peer, uint32_t request, int status, uint64_t number,
                           const char *why);

/* waiters.c */
/* If memory has run out it fails the job and returns NULL. */
struct ps_waiter *ps_waiters_add(struct ps_scheduler *scheduler, struct ps_waiters *waiters,
                                 struct ps_control_peer *peer, uint32_t request, uint64_t timeout_ns);
void ps_waiters_answer(struct ps_waiters *waiters, struct ps_waiter *waiter, int status, uint64_t number,
                       const char *why);
void ps_waiters_answer_all(struct ps_waiters *waiters, int status, const char *why);
/* Drop the requests of @peer, or with NULL everyone's, and return how many there were. */
uint32_t ps_waiters_drop(struct ps_waiters *waiters, const struct ps_control_peer *peer);
/* Drop every request of @peer, or with NULL everyone's, whatever it waits for. */
void ps_waiters_drop_everywhere(struct ps_scheduler *scheduler, const struct ps_control_peer *peer);
/* Nodes named for a message, as "workers 1, 3-7 and server 0". */
struct ps_rank_list {
	char text[200];
};
void ps_rank_list_add(struct ps_rank_list *list, const char *role, const bool *listed, uint32_t count);
/* Add a table's name, while there is room, as in: "users", "items", ... */
void ps_rank_list_add_name(struct ps_rank_list *list, const char *name);
/* Name the nodes for which @listed returns true. */
struct ps_rank_list ps_list_nodes(struct ps_scheduler *scheduler,
                                  bool (*listed)(const struct ps_control_peer *peer, const void *context),
                                  const void *context);

/* admission.c */
ps_handler_fn ps_admission_hello;
/* Fill in @words, as for ps_membership.translation, if the peer's connection crosses NAT. */
void ps_admission_note_translation(const struct ps_control_peer *peer, char words[PS_TRANSLATION_SIZE]);

/* gathering.c */
ps_handler_fn ps_gathering_logical_workers;
/* Fails if the job has no room for this initial member. */
int ps_gathering_admit(struct ps_scheduler *scheduler, const struct ps_control_hello *hello);
void ps_gathering_add(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
/* A node has gone before the job was complete. If it is @lost, the job does not wait for another in its place. */
void ps_gathering_gone(struct ps_scheduler *scheduler, const struct ps_control_peer *peer, bool lost);
uint64_t ps_gathering_tick(struct ps_scheduler *scheduler);

/* startup.c */
void ps_peer_set_name(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
void ps_startup_begin(struct ps_scheduler *scheduler);
/* Welcome the nodes, once it is known which checkpoint the job resumes. */
void ps_startup_welcome(struct ps_scheduler *scheduler);
ps_handler_fn ps_startup_started;
/* The job no longer waits for one node to open its port. */
void ps_startup_count_down(struct ps_scheduler *scheduler);
/* Drop a worker that has joined an elastic job and then opened no port in time. */
void ps_startup_drop_late(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
uint64_t ps_startup_tick(struct ps_scheduler *scheduler);

/* resume.c */
void ps_resume_disk_done(struct ps_scheduler *scheduler);
bool ps_position_set(struct ps_position *position, const void *data, size_t bytes);

/* welcome.c */
void ps_welcome_everyone(struct ps_scheduler *scheduler);
void ps_welcome_newcomer(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank);
/* The WELCOME for @peer, as far as it is the same for every role. */
struct ps_control_welcome ps_welcome_describe_job(const struct ps_scheduler *scheduler,
                                                  const struct ps_control_peer *peer);
void ps_welcome_send(struct ps_scheduler *scheduler, struct ps_control_peer *peer, struct ps_control_welcome *welcome);

/* map.c */
/* Make the first map, once the nodes have their ranks. */
int ps_map_create(struct ps_scheduler *scheduler);
void ps_map_send(struct ps_scheduler *scheduler, struct ps_control_peer *peer);

/* presence.c */
void ps_presence_newcomer_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
/* A node's connection has ended. @how follows its name in the error, as "died: it was killed or it crashed". */
void ps_presence_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how);
/* As the job starts to run: announce the death of each initial worker that is no longer there. */
void ps_presence_announce_missing(struct ps_scheduler *scheduler);
void ps_presence_check_end(struct ps_scheduler *scheduler);
ps_handler_fn ps_presence_leave, ps_presence_seen;

/* readers.c */
/* Returns a negative errno to refuse a reader, or else its rank. */
int ps_readers_admit(struct ps_scheduler *scheduler, const struct ps_control_hello *hello);
void ps_readers_welcome(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank);
void ps_readers_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
void ps_readers_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how);
/* The job is over: tell every reader @why. */
void ps_readers_dismiss(struct ps_scheduler *scheduler, const char *why);
ps_handler_fn ps_readers_seen, ps_readers_find_table;

/* serving.c */
ps_handler_fn ps_serving_load_done;
void ps_serving_disk_done(struct ps_scheduler *scheduler);
uint64_t ps_serving_tick(struct ps_scheduler *scheduler);
/* As ps_registry_find(). */
int ps_serving_find(const struct ps_scheduler *scheduler, struct ps_control_peer *reader, const char *name,
                    struct ps_served_table *found);
void ps_serving_free(struct ps_scheduler *scheduler);

/* barriers.c */
ps_handler_fn ps_barriers_enter, ps_barriers_withdraw;
/* Call when a node has left: a barrier may now be complete, or impossible. */
void ps_barriers_review(struct ps_scheduler *scheduler);
uint64_t ps_barriers_tick(struct ps_scheduler *scheduler);

/* tables.c */
ps_handler_fn ps_registry_open, ps_registry_seed, ps_registry_made, ps_registry_drop, ps_registry_dropped;
/* For a reader. Fails with -EAGAIN while the hosts are making the table, or with -ENOENT. */
int ps_registry_find(const struct ps_registry *registry, const char *name, struct ps_served_table *found);
void ps_registry_note_restored(struct ps_scheduler *scheduler);
/* Have the hosts load the restored tables that no worker has opened. The next checkpoint would otherwise lack them. */
void ps_registry_load_unopened(struct ps_scheduler *scheduler);
uint64_t ps_registry_tick(struct ps_scheduler *scheduler);
void ps_registry_free(struct ps_registry *registry);

/* checkpoints.c */
ps_handler_fn ps_checkpointer_cut_done, ps_checkpointer_written;
void ps_checkpointer_begin(struct ps_scheduler *scheduler);
bool ps_checkpointer_is_before_cut(const struct ps_checkpointer *checkpointer);
/* The current phase lasts until ps_checkpointer_stop_awaiting() has been called for each such @peer. */
void ps_checkpointer_send_and_await(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                                    const struct ps_message *message);
void ps_checkpointer_stop_awaiting(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
void ps_checkpointer_worker_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
void ps_checkpointer_disk_done(struct ps_scheduler *scheduler);
/* For an attempt that is under way. Returns when to call again. */
uint64_t ps_checkpointer_check_deadlines(struct ps_scheduler *scheduler);
void ps_checkpointer_free(struct ps_scheduler *scheduler);

/* checkpoint_pause.c */
ps_handler_fn ps_pause_held, ps_pause_reached;
void ps_pause_begin(struct ps_scheduler *scheduler);
/* Moves on through the phases that have nobody left to wait for. Returns true when the cut can be taken. */
bool ps_pause_proceed(struct ps_scheduler *scheduler);
void ps_pause_release(struct ps_scheduler *scheduler);
/* @peer has given its state and is not going on to another step, so the step that was agreed may never come. */
void ps_pause_reconsider(struct ps_scheduler *scheduler, const struct ps_control_peer *peer);
/* What has kept the pause from completing, as a clause. */
const char *ps_pause_delay(struct ps_scheduler *scheduler);
uint64_t ps_pause_tick(struct ps_scheduler *scheduler);

/* states.c */
ps_handler_fn ps_states_receive, ps_states_commit, ps_states_send;
/* Give the resumed checkpoint's states to their ranks. */
void ps_states_restore(struct ps_scheduler *scheduler);

/* checkpoint_triggers.c */
ps_handler_fn ps_checkpointer_request;
void ps_checkpointer_ask(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t request);
uint64_t ps_checkpointer_tick(struct ps_scheduler *scheduler);
/* Call when no worker is left. Returns false while a checkpoint is being saved, or if the final one has failed. */
bool ps_checkpointer_allows_end(struct ps_scheduler *scheduler);

#endif
