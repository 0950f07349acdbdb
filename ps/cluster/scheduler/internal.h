/* The functions that the files of this folder share. */
#ifndef PS_SCHEDULER_INTERNAL_H
#define PS_SCHEDULER_INTERNAL_H

#include "cluster/scheduler/state.h"
#include <assert.h>

/* How a node is lost whose buffers cannot grow. It follows the node's name. */
#define PS_LOST_TO_MEMORY "has more mail under way than the scheduler has memory for"

/* A handler returns false if the message breaks the protocol. */
typedef bool ps_handler_fn(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                           const struct ps_message *message);

/* scheduler.c */
void ps_scheduler_fail(struct ps_scheduler *scheduler, int status, const char *format, ...) TIL_PRINTF(3, 4);
/* Remove a node from the job and tell it why, in case it is still listening. @how is as for ps_presence_gone(). */
void ps_scheduler_disconnect(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how);
/* Free the slots and the map. */
void ps_scheduler_forget_roster(struct ps_scheduler *scheduler);
/* Closes the connection and adds nothing to its output, so that the node takes the scheduler for dead. */
void ps_scheduler_hang_up(struct ps_control_peer *peer);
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
/* A queue of the numbers that a host has yet to confirm. If memory has run out, pushing fails the job. */
void ps_unconfirmed_push(struct ps_scheduler *scheduler, struct ps_bytes *queue, uint32_t number);
bool ps_unconfirmed_pop(struct ps_bytes *queue, uint32_t *number);
/* Pops only if @number is the oldest. */
bool ps_unconfirmed_take(struct ps_bytes *queue, uint64_t number);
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

/* absence.c: call it after counting the missed heartbeats. */
void ps_absence_check_link(struct ps_scheduler *scheduler);

/* admission.c */
ps_handler_fn ps_admission_hello, ps_admission_drain, ps_admission_rejoin;
void ps_admission_record(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                         const struct ps_control_hello *hello);
/* Send til_last_error() and close the connection. Returns true. */
bool ps_admission_refuse(struct ps_control_peer *peer, int status);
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
void ps_welcome_newcomer(struct ps_scheduler *scheduler, struct ps_control_peer *peer, bool replacement);
/* The WELCOME for @peer, as far as it is the same for every role. */
struct ps_control_welcome ps_welcome_describe_job(const struct ps_scheduler *scheduler,
                                                  const struct ps_control_peer *peer);
void ps_welcome_send(struct ps_scheduler *scheduler, struct ps_control_peer *peer, struct ps_control_welcome *welcome);

/* map.c */
/* Make the first map, once the nodes have their ranks. */
int ps_map_create(struct ps_scheduler *scheduler);
ps_handler_fn ps_map_seen;
bool ps_map_has_copy_on(const struct ps_partition_map *map, int host);
/* Call it for each change of the map or of the hosts. Returns the new epoch. */
uint32_t ps_map_edit(struct ps_scheduler *scheduler);
void ps_map_drop_backup(struct ps_scheduler *scheduler, uint32_t shard);
void ps_map_promote(struct ps_scheduler *scheduler, uint32_t shard);
void ps_map_send(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
/* Send the map to the nodes that lack it and may have it. */
void ps_map_publish(struct ps_scheduler *scheduler);
/* Whether the servers must wait for a worker to confirm the map. */
bool ps_map_is_withheld(const struct ps_scheduler *scheduler);
/* Whether the servers have been sent the map as it is. */
bool ps_map_is_published(const struct ps_scheduler *scheduler);

/* backups.c */
ps_handler_fn ps_backups_report;
/* Call once the map exists. */
int ps_replication_begin(struct ps_scheduler *scheduler);
uint64_t ps_replication_tick(struct ps_scheduler *scheduler);
void ps_replication_free(struct ps_replication *replication);
/* Drop a backup that has failed, and avoid its host for a while. */
void ps_backups_give_up(struct ps_scheduler *scheduler, uint32_t shard, const char *why);
void ps_backups_avoid(struct ps_scheduler *scheduler, struct ps_control_peer *host);
bool ps_backups_are_current(const struct ps_scheduler *scheduler);

/* moves.c */
/* Begin the next move, if one is wanted and allowed. */
void ps_moves_review(struct ps_scheduler *scheduler, const struct ps_policy *policy);
/* The successor has caught up, or the primary has handed over. */
void ps_moves_finish(struct ps_scheduler *scheduler, uint32_t shard);
/* Call off this shard's move, if it has one. */
void ps_moves_cancel(struct ps_scheduler *scheduler, uint32_t shard);
/* The same after a failure, whose target is avoided for a while. */
void ps_moves_give_up(struct ps_scheduler *scheduler, uint32_t shard, const char *why);
bool ps_moves_is_handing_over(const struct ps_scheduler *scheduler);

/* failover.c */
void ps_failover_lose(struct ps_scheduler *scheduler, struct ps_control_peer *server, const char *how);
/* Take the copies of a rank that has no process out of the map, or fail the job. @cause says who was lost, and how. */
void ps_failover_vacate(struct ps_scheduler *scheduler, uint32_t rank, const char *cause);
uint64_t ps_failover_tick(struct ps_scheduler *scheduler);

/* unreachable.c */
void ps_unreachable_backup(struct ps_scheduler *scheduler, uint32_t shard, const char *why);
void ps_unreachable_successor(struct ps_scheduler *scheduler, uint32_t shard, const char *why);
void ps_unreachable_primary(struct ps_scheduler *scheduler, struct ps_control_peer *client, uint32_t shard,
                            const char *why);

/* servers.c */
uint32_t ps_servers_count(const struct ps_scheduler *scheduler);
/* Returns a negative errno to refuse a server that comes to a running job, or else its rank. */
int ps_servers_admit(const struct ps_scheduler *scheduler, const struct ps_control_hello *hello);
void ps_servers_welcome(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank);
void ps_servers_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
/* Go on with whatever waited for the answers of a server that has gone. */
void ps_servers_stop_awaiting(struct ps_scheduler *scheduler, struct ps_control_peer *server);
/* Warn, once, if the loss of one machine would end the job in spite of its replicas. */
void ps_servers_check_machines(struct ps_scheduler *scheduler);

/* draining.c */
/*
 * Returns as til_ps_drain(). *@process is 0 at first, and then names the server that is being drained, so that a later
 * holder of its rank is left alone.
 */
int ps_draining_ask(struct ps_scheduler *scheduler, uint32_t rank, uint32_t *process);
void ps_draining_review(struct ps_scheduler *scheduler);

/* recovery.c and recovery_views.c */
/* Returns a negative errno to refuse a REJOIN. Otherwise the peer's next messages are for ps_recovery_receive(). */
int ps_recovery_admit(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *rejoin);
ps_handler_fn ps_recovery_receive, ps_recovery_progress, ps_recovery_old_tasks_done, ps_recovery_late_news;
/* Refuses a HELLO in PS_JOB_RECOVERING. */
int ps_recovery_turn_away(struct ps_scheduler *scheduler, const struct ps_control_hello *hello);
void ps_recovery_disk_done(struct ps_scheduler *scheduler);
bool ps_recovery_holds_disk(const struct ps_scheduler *scheduler);
/* Call it before the hosts are told that this worker has gone. */
void ps_recovery_entrust(struct ps_scheduler *scheduler, uint32_t rank);
uint64_t ps_recovery_tick(struct ps_scheduler *scheduler);
void ps_recovery_free(struct ps_scheduler *scheduler);
void ps_returner_free(struct ps_control_peer *peer);

/* presence.c */
/* Tell every node the state of that worker's slot. */
void ps_presence_announce(struct ps_scheduler *scheduler, uint32_t rank);
void ps_presence_newcomer_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
/* A node's connection has ended. @how follows its name in the error, as "died: it was killed or it crashed". */
void ps_presence_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how);
/* As the job starts to run: announce the death of each initial worker that is no longer there. */
void ps_presence_announce_missing(struct ps_scheduler *scheduler);
/* Take a node off the roster, and drop its requests. */
void ps_presence_forget(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
/* Tell a server that has joined which workers have come and gone. */
void ps_presence_brief_host(struct ps_scheduler *scheduler, struct ps_control_peer *host);
void ps_presence_host_gone(struct ps_scheduler *scheduler, struct ps_control_peer *host);
void ps_presence_check_end(struct ps_scheduler *scheduler);
ps_handler_fn ps_presence_leave, ps_presence_seen;

/* readers.c */
/* Returns a negative errno to refuse a reader, or else its rank. */
int ps_readers_admit(struct ps_scheduler *scheduler, const struct ps_control_hello *hello);
void ps_readers_welcome(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank);
void ps_readers_assign(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank);
void ps_readers_announce_gone(struct ps_scheduler *scheduler, uint32_t rank);
void ps_readers_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
void ps_readers_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how);
/* The job is over: tell every reader @why. */
void ps_readers_dismiss(struct ps_scheduler *scheduler, const char *why);
void ps_readers_brief_host(struct ps_scheduler *scheduler, struct ps_control_peer *host);
/* One more host expects that reader's connections, or has gone. */
void ps_readers_confirm(struct ps_scheduler *scheduler, uint32_t rank);
ps_handler_fn ps_readers_find_table;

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
ps_handler_fn ps_registry_open, ps_registry_seed;
/* For a reader. Fails with -EAGAIN while the hosts are making the table, or with -ENOENT. */
int ps_registry_find(const struct ps_registry *registry, const char *name, struct ps_served_table *found);
/* The table has no id yet. */
int ps_registry_add(struct ps_registry *registry, const struct ps_table_spec *spec, const char *owner,
                    struct ps_registered_table **result);
void ps_registry_withdraw_name(struct ps_registry *registry, struct ps_registered_table *table);
void ps_registry_note_restored(struct ps_scheduler *scheduler);
/* Have the hosts load the restored tables that no worker has opened. The next checkpoint would otherwise lack them. */
void ps_registry_load_unopened(struct ps_scheduler *scheduler);
void ps_registry_free(struct ps_registry *registry);

/* table_orders.c */
ps_handler_fn ps_registry_made, ps_registry_drop, ps_registry_dropped;
/* Give the table an id, and have the hosts make it. */
void ps_registry_request(struct ps_scheduler *scheduler, struct ps_registered_table *table);
/* Reply with @status at once, unless hosts have yet to make or drop the table. */
void ps_registry_reply(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t request,
                       const struct ps_registered_table *table, int status);
void ps_registry_send_table(struct ps_control_peer *host, struct ps_registered_table *table, bool restores);
/* Have a server that has joined make the job's tables. */
void ps_registry_brief_host(struct ps_scheduler *scheduler, struct ps_control_peer *host);
void ps_registry_host_gone(struct ps_scheduler *scheduler, struct ps_control_peer *host);
/* Whether no table is being made or dropped. */
bool ps_registry_is_settled(const struct ps_registry *registry);
uint64_t ps_registry_tick(struct ps_scheduler *scheduler);

/* checkpoints.c */
ps_handler_fn ps_checkpointer_cut_done, ps_checkpointer_written;
void ps_checkpointer_begin(struct ps_scheduler *scheduler);
bool ps_checkpointer_is_before_cut(const struct ps_checkpointer *checkpointer);
/* The current phase lasts until ps_checkpointer_stop_awaiting() has been called for each such @peer. */
void ps_checkpointer_send_and_await(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                                    const struct ps_message *message);
void ps_checkpointer_stop_awaiting(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
void ps_checkpointer_worker_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
void ps_checkpointer_host_gone(struct ps_scheduler *scheduler, struct ps_control_peer *host);
/* A new primary has no record of the changes since the last cut, so the next checkpoint must be full. */
void ps_checkpointer_note_promotion(struct ps_scheduler *scheduler);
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
