/* Whole jobs whose scheduler is killed after each move in turn, and started again. */
#include "wired.h"

TestSuite(recovery_sweeps, .fini = wired_close);

enum {
	WORKERS = 3,
	SERVERS = 3
};

enum line {
	OPEN_KEPT,
	FIRST_BARRIER,
	OPEN_TOO_LARGE,
	SECOND_BARRIER,
	OPEN_SCRATCH,
	CHECKPOINT,
	THIRD_BARRIER,
	DROP_SCRATCH,
	LAST_BARRIER,
	LEAVE,
	DONE
};

static struct run {
	char name[64];
	uint32_t ids[DONE];
	bool has_id[DONE];
	struct process *reader;
	struct process *new_server;
	bool has_disturbed;
} run;

static void begin_line(struct process *worker)
{
	static const char *const names[DONE] = {
	        [OPEN_KEPT] = "kept", [OPEN_TOO_LARGE] = "too large", [OPEN_SCRATCH] = "scratch"};

	worker->step = 100 * (uint64_t)(ps_member_info(worker->member)->worker_rank + 1) + worker->line;
	if (worker->line == CHECKPOINT || worker->line == LEAVE)
		wired_report(worker);
	if (names[worker->line]) {
		struct ps_table_spec spec = dense_spec(names[worker->line], 100, TIL_PS_ASYNC);

		ps_member_begin_open_table(worker->member, &worker->request, &spec);
	} else if (worker->line == CHECKPOINT) {
		ps_member_begin_checkpoint_together(worker->member, &worker->request);
	} else if (worker->line == DROP_SCRATCH) {
		ps_member_begin_drop_table(worker->member, &worker->request, run.ids[OPEN_SCRATCH]);
	} else if (worker->line == LEAVE) {
		ps_member_begin_leave(worker->member, &worker->request);
	} else {
		ps_member_begin_barrier(worker->member, &worker->request, TIL_PS_WORKER, 0, 0);
	}
}

static void check_servers_have(uint32_t id, const char *name, bool dropped)
{
	for (uint32_t rank = 0; rank < SERVERS; rank++) {
		const struct process *server = wired_server(rank);

		cr_assert(!server->member || (!strcmp(server->tables[id], name) && server->dropped[id] == dropped),
		          "%s: a call on table \"%s\" has returned before server %u was done", run.name, name, rank);
	}
}

static void check_line(struct process *worker, int status)
{
	enum line line = worker->line;

	cr_assert_eq(status, line == OPEN_TOO_LARGE ? -ENOMEM : 0, "%s: line %d: %s", run.name, line, til_last_error());
	if (line == OPEN_KEPT || line == OPEN_SCRATCH) {
		cr_assert(!run.has_id[line] || run.ids[line] == worker->request.number, "%s: one name has two ids",
		          run.name);
		run.ids[line] = (uint32_t)worker->request.number;
		run.has_id[line] = true;
		check_servers_have(run.ids[line], line == OPEN_KEPT ? "kept" : "scratch", false);
	} else if (line == DROP_SCRATCH) {
		check_servers_have(run.ids[OPEN_SCRATCH], "scratch", true);
	} else if (line != OPEN_TOO_LARGE && line != LEAVE) {
		for (uint32_t rank = 0; rank < WORKERS; rank++)
			cr_assert_geq(wired_worker(rank)->line + wired_worker(rank)->is_asking, line + 1,
			              "%s: barrier %d has opened without worker %u", run.name, line, rank);
	}
	for (uint32_t rank = 0; line == CHECKPOINT && rank < WORKERS; rank++)
		cr_assert_eq(wired.disk.states[rank], 100 * (rank + 1) + CHECKPOINT, "%s: the checkpoint lacks a state",
		             run.name);
}

static bool train(struct process *worker)
{
	if (worker->line == DONE) {
		wired_exit(worker);
		return true;
	}
	if (!worker->is_asking) {
		begin_line(worker);
		return worker->is_asking = true;
	}
	int status = ps_member_poll(worker->member, &worker->request);

	if (status == -EINPROGRESS)
		return false;
	check_line(worker, status);
	worker->is_asking = false;
	worker->line++;
	return true;
}

static bool is_safe(const struct ps_partition_map *map)
{
	for (uint32_t index = 0; index < map->count; index++)
		if (map->shards[index].backup_state != PS_BACKUP_CURRENT)
			return false;
	return true;
}

/* A reader joins, a server dies, and another takes its place, all while the workers go on. */
static void disturb(void)
{
	if (wired_worker(0)->line < SECOND_BARRIER || run.has_disturbed)
		return;
	cr_assert(is_safe(wired_worker(0)->map));
	run.has_disturbed = true;
	wired_kill(wired_server(2));
	run.reader = wired_add(TIL_PS_READER, PS_ANY_RANK);
	run.new_server = wired_add(TIL_PS_SERVER, 2);
}

static bool is_over(void)
{
	for (const struct process *process = wired.processes; process < wired.processes + wired.count; process++) {
		/* A server whose joining no other node has heard of is turned away, if it is the last to come back. */
		if (process == run.reader || (process == run.new_server && strstr(process->why, "was dropped")))
			continue;
		cr_assert_not(*process->why, "%s: %s", run.name, process->why);
		if (process->member && process->has_begun)
			return false;
	}
	return wired_worker(0)->line == DONE;
}

/* Whether the scheduler has sent WELCOME to only some of the nodes. */
static bool is_half_formed(void)
{
	unsigned welcomed = 0;

	for (unsigned index = 0; index < SERVERS + WORKERS; index++)
		welcomed += wired.processes[index].has_begun || !ps_member_poll_join(wired.processes[index].member);
	return welcomed && welcomed < SERVERS + WORKERS;
}

static void begin_job(unsigned seed)
{
	struct ps_scheduler_config config = wired_config(WORKERS, SERVERS);

	strcpy(config.checkpoints.dir, "/checkpoints");
	config.checkpoints.every_ns = 10000 * SECOND;
	wired_open(&config, seed);
	for (uint32_t rank = 0; rank < SERVERS; rank++)
		wired_add(TIL_PS_SERVER, rank);
	for (uint32_t rank = 0; rank < WORKERS; rank++)
		wired_add(TIL_PS_WORKER, rank)->program = train;
}

/* Kills it after @first moves, and its successor after @second more, unless that is 0. Returns the moves of the job. */
static unsigned run_job(unsigned seed, bool disturbs, unsigned first, unsigned second)
{
	unsigned kill_at = first;

	run = (struct run){.has_disturbed = !disturbs};
	snprintf(run.name, sizeof(run.name), "seed %u, killed at %u and %u", seed, first, second);
	begin_job(seed);
	while (!is_over()) {
		cr_assert_lt(wired.now_ns, 60 * SECOND, "%s: the job hangs", run.name);
		wired_move(TIL_NEVER);
		disturb();
		if (wired.moves < kill_at || is_half_formed())
			continue;
		wired_kill_scheduler();
		for (uint32_t rank = 0; rank < WORKERS; rank++)
			cr_assert_not(wired_worker(rank)->member && wired_worker(rank)->is_held,
			              "%s: a worker stays held", run.name);
		wired_start_scheduler();
		kill_at = second && kill_at == first ? wired.moves + second : UINT32_MAX;
	}
	for (uint32_t rank = 0; rank < WORKERS; rank++) {
		cr_assert_eq(wired.disk.positions[rank], 100 * (rank + 1) + LEAVE, "%s: worker %u's position", run.name,
		             rank);
		cr_assert_eq(wired.disk.states[rank], wired.disk.positions[rank], "%s: worker %u's state", run.name,
		             rank);
	}
	cr_assert(wired_server(0)->has_ended && wired_server(1)->has_ended, "%s", run.name);
	wired_close();
	return wired.moves;
}

Test(recovery_sweeps, a_job_ends_well_whenever_its_scheduler_dies)
{
	for (unsigned move = 1, moves = run_job(0, false, UINT32_MAX, 0); move < moves; move++)
		run_job(0, false, move, 0);
}

Test(recovery_sweeps, it_may_die_during_a_failover_or_while_a_server_joins)
{
	for (unsigned move = 1, moves = run_job(2, true, UINT32_MAX, 0); move < moves; move++)
		run_job(2, true, move, 0);
}

Test(recovery_sweeps, its_successor_may_die_as_it_takes_over)
{
	for (unsigned seed = 0; seed < 500; seed++)
		run_job(seed, seed % 2, 1 + seed * 37 % 1103, 1 + seed * 13 % 397);
}
