#include "wired.h"

#include <stdlib.h>

struct wired wired;

static unsigned pick(unsigned count)
{
	wired.random = wired.random * 6364136223846793005u + 1442695040888963407u;
	return (unsigned)(wired.random >> 33) % count;
}

/* A node's events */

static void on_failed(void *context, const char *why)
{
	snprintf(((struct process *)context)->why, TIL_ERROR_MAX, "%s", why);
}

static void on_presence(void *context, uint32_t rank, enum ps_presence presence, uint32_t incarnation)
{
	struct process *process = context;
	uint32_t capacity = ps_member_info(process->member)->worker_capacity;
	uint32_t index = rank < capacity ? rank : WIRED_RANKS + rank - capacity;

	if (process->roles == TIL_PS_SERVER && presence == PS_WORKER_JOINED)
		cr_assert_not(process->is_present[index], "rank %u has joined twice", rank);
	process->is_present[index] = presence == PS_WORKER_JOINED;
	process->incarnations[index] = incarnation;
}

static int on_create_table(void *context, uint32_t id, const struct ps_table_spec *spec, bool restores)
{
	struct process *server = context;

	cr_assert(id < WIRED_TABLES && !*server->tables[id], "table %u, \"%s\", is made twice", id, spec->name);
	if (!strcmp(spec->name, "too large") && ps_member_info(server->member)->host == 1)
		return til_fail(-ENOMEM, "no memory");
	snprintf(server->tables[id], TIL_PS_NAME_MAX, "%s", spec->name);
	return server->restored[id] = restores;
}

static int on_drop_table(void *context, uint32_t id, unsigned attempt)
{
	struct process *server = context;

	cr_assert_not(server->dropped[id], "table %u is dropped twice", id);
	server->dropped[id] = attempt;
	return attempt ? 0 : -EAGAIN;
}

/* Backups are made and filled at once. */
static void on_map(void *context, const struct ps_partition_map *map, const struct ps_host *hosts, uint32_t count)
{
	struct process *process = context;
	int host = ps_member_info(process->member)->host;

	(void)hosts, (void)count;
	cr_assert(!process->map || map->epoch >= process->map->epoch, "the map's epoch has gone back");
	free(process->map);
	process->map = memcpy(malloc(ps_map_bytes(map->count)), map, ps_map_bytes(map->count));
	for (uint32_t index = 0; index < map->count; index++) {
		const struct ps_partition *shard = &map->shards[index];

		if (ps_standby_on(shard, host).state == PS_BACKUP_PREPARING)
			ps_member_report_shard(process->member, index, ps_standby_on(shard, host).epoch,
			                       PS_BACKUP_PREPARED, "");
		if (ps_is_primary(shard, host) && shard->successor_state == PS_BACKUP_COPYING)
			ps_member_report_shard(process->member, index, shard->successor_epoch, PS_BACKUP_CAUGHT_UP, "");
		if (ps_is_primary(shard, host) && shard->is_handing_over)
			ps_member_report_shard(process->member, index, shard->primary_epoch, PS_PRIMARY_HANDED_OVER,
			                       "");
		if (ps_is_primary(shard, host) && shard->backup_state == PS_BACKUP_COPYING)
			ps_member_report_shard(process->member, index, shard->backup_epoch, PS_BACKUP_CAUGHT_UP, "");
	}
}

static void on_hold(void *context, uint32_t order)
{
	struct process *worker = context;

	worker->is_held = true;
	ps_member_checkpoint_held(worker->member, order, worker->step, NULL, 0);
}

static void on_advance(void *context, uint32_t order, uint64_t step, const void *rounds, size_t count)
{
	struct process *worker = context;

	(void)step, (void)rounds, (void)count;
	worker->is_held = true;
	ps_member_checkpoint_reached(worker->member, order, worker->step, true, &worker->step, sizeof(worker->step));
}

static void on_release(void *context)
{
	((struct process *)context)->is_held = false;
}

static int on_cut(void *context, uint32_t tables, uint64_t number, uint64_t parent)
{
	(void)context, (void)tables, (void)number, (void)parent;
	return 0;
}

static int on_write(void *context, uint64_t number, char **receipts)
{
	struct process *server = context;

	(void)number;
	for (uint32_t index = 0; index < server->map->count; index++)
		if (ps_is_primary(&server->map->shards[index], ps_member_info(server->member)->host))
			receipts[index] = strdup("{}");
	return 0;
}

static bool is_in_use(void *context)
{
	return ((struct process *)context)->is_in_use;
}

static int find_finished(void *context)
{
	const struct process *server = context;

	for (int rank = 0; rank < WIRED_RANKS; rank++)
		if (server->has_finished[rank] && server->is_present[rank])
			return rank;
	return -1;
}

void wired_report(struct process *worker)
{
	ps_member_send_state(worker->member, &worker->step, sizeof(worker->step));
	ps_member_commit_state(worker->member, worker->step, true, &worker->step, sizeof(worker->step));
}

/* The disk */

static void read_newest(struct ps_checkpoint_summary *summary)
{
	*summary = (struct ps_checkpoint_summary){.number = wired.disk.number, .worker_count = wired.config.workers};
	summary->positions = calloc(WIRED_RANKS, sizeof(*summary->positions));
	summary->states = calloc(WIRED_RANKS, sizeof(struct ps_state *));
	summary->tables = calloc(WIRED_TABLES, sizeof(*summary->tables));
	for (uint32_t rank = 0; rank < summary->worker_count; rank++) {
		if (wired.disk.positions[rank])
			summary->positions[rank] =
			        (struct ps_position){memcpy(malloc(8), &wired.disk.positions[rank], 8), 8};
		if (wired.disk.states[rank])
			summary->states[rank] = ps_state_new(&wired.disk.states[rank], 8);
	}
	for (const char **name = wired.disk.tables; *name; name++)
		summary->tables[summary->table_count++] = dense_spec(*name, 100, TIL_PS_ASYNC);
}

static void commit(const struct ps_checkpoint_summary *summary)
{
	wired.disk = (struct wired_disk){.number = summary->number};
	for (uint32_t rank = 0; rank < summary->worker_count; rank++) {
		if (summary->positions[rank].bytes)
			memcpy(&wired.disk.positions[rank], summary->positions[rank].data, 8);
		if (summary->states[rank])
			memcpy(&wired.disk.states[rank], summary->states[rank]->data, 8);
	}
}

static bool run_disk(void)
{
	struct ps_disk_job *job = wired.disk_job;

	wired.disk_job = NULL;
	if (!job)
		return (wired.disk_job = ps_scheduler_take_disk_job(wired.scheduler));
	job->status = job->task == PS_DISK_FIND_NEWEST ? wired.disk.status : 0;
	snprintf(job->why, sizeof(job->why), "the folder is in use");
	if (job->task == PS_DISK_FIND_NEWEST && wired.disk.number && !job->status)
		read_newest(&job->summary);
	else if (job->task == PS_DISK_PREPARE)
		job->summary.number = wired.disk.number + 1;
	else if (job->task == PS_DISK_COMMIT)
		commit(&job->summary);
	ps_scheduler_disk_done(wired.scheduler, wired.now_ns);
	return true;
}

/* The wires */

static void hang_up_on(struct process *process)
{
	if (process->peer)
		ps_scheduler_lose(wired.scheduler, process->peer, wired.now_ns);
	process->peer = NULL;
	if (process->member)
		ps_member_lose(process->member, 0, wired.now_ns);
}

/* Takes a few messages, or a part of one. */
static size_t take_piece(struct ps_bytes *out, uint8_t piece[PS_HEADER_BYTES * 8])
{
	size_t bytes =
	        til_min(ps_bytes_size(out), pick(4) ? PS_HEADER_BYTES * (1 + pick(8)) : 1 + pick(PS_HEADER_BYTES));

	if (bytes)
		memcpy(piece, out->data + out->begin, bytes);
	ps_bytes_consume(out, bytes);
	return bytes;
}

static bool carry_up(struct process *process)
{
	uint8_t piece[PS_HEADER_BYTES * 8];
	size_t bytes = process->peer && !process->is_cut_off ? take_piece(ps_member_output(process->member), piece) : 0;

	if (bytes)
		ps_scheduler_receive(wired.scheduler, process->peer, piece, bytes, wired.now_ns);
	return bytes;
}

static bool carry_down(struct process *process)
{
	uint8_t piece[PS_HEADER_BYTES * 8];

	if (!process->peer || process->is_cut_off)
		return false;
	size_t bytes = take_piece(ps_control_peer_output(process->peer), piece);

	if (bytes)
		ps_member_receive(process->member, piece, bytes, wired.now_ns);
	else if (ps_control_peer_is_closing(process->peer))
		hang_up_on(process);
	else
		return false;
	return true;
}

static bool tend_connection(struct process *process)
{
	enum ps_connection_state state = ps_member_connection(process->member);

	if (state == PS_CONNECTION_WANTED && wired.scheduler && !process->is_cut_off) {
		process->peer = ps_scheduler_accept(wired.scheduler, "", process);
		ps_member_connected(process->member, wired.now_ns);
	} else if (state == PS_CONNECTION_WANTED || state == PS_CONNECTION_CLOSING) {
		hang_up_on(process);
	}
	return state == PS_CONNECTION_WANTED || state == PS_CONNECTION_CLOSING;
}

static bool run_task(struct process *process)
{
	return !process->stalls && ps_member_run_task(process->member) != PS_NO_TASK;
}

static bool live(struct process *process)
{
	struct ps_member_events events = {process,
	                                  on_failed,
	                                  on_presence,
	                                  on_create_table,
	                                  on_drop_table,
	                                  .map_changed = on_map,
	                                  .checkpoint_hold = on_hold,
	                                  .checkpoint_advance = on_advance,
	                                  .checkpoint_cut = on_cut,
	                                  .checkpoint_release = on_release,
	                                  .checkpoint_write = on_write,
	                                  .is_in_use = is_in_use,
	                                  .find_finished = find_finished};

	if (!process->has_begun) {
		int status = ps_member_poll_join(process->member);

		if (status && status != -EINPROGRESS && status != -EAGAIN)
			on_failed(process, til_last_error());
		if (!status)
			ps_member_begin_start(process->member, process->roles == TIL_PS_SERVER ? "address" : "",
			                      &events);
		return process->has_begun = !status;
	}
	process->has_ended = !ps_member_poll_end(process->member);
	if (process->has_ended && process->roles == TIL_PS_SERVER) {
		wired_exit(process);
		return true;
	}
	return process->program && !ps_member_poll_start(process->member) && process->program(process);
}

static bool move_process(struct process *process)
{
	static bool (*const moves[])(struct process *) = {carry_up, carry_down, tend_connection, run_task, live};
	enum {
		MOVES = sizeof(moves) / sizeof(*moves)
	};

	for (unsigned i = 0, first = pick(MOVES); process->member && i < MOVES; i++)
		if (moves[(first + i) % MOVES](process))
			return true;
	return false;
}

static uint64_t tick(void)
{
	uint64_t next_ns = wired.scheduler ? ps_scheduler_tick(wired.scheduler, wired.now_ns) : TIL_NEVER;

	for (unsigned index = 0; index <= wired.count; index++) {
		struct process *process = index < wired.count ? &wired.processes[index] : &wired.own;

		if (process->member)
			next_ns = til_min(next_ns, ps_member_tick(process->member, wired.now_ns));
	}
	return next_ns;
}

void wired_move(uint64_t until_ns)
{
	uint64_t next_ns = tick();
	unsigned count = wired.count + 2;

	for (unsigned i = 0, first = pick(count); i < count; i++) {
		unsigned index = (first + i) % count;

		if (index > wired.count ? wired.scheduler && run_disk()
		                        : move_process(index < wired.count ? &wired.processes[index] : &wired.own)) {
			wired.moves++;
			return;
		}
	}
	wired.now_ns = til_max(wired.now_ns, til_min(til_min(next_ns, until_ns), wired.now_ns + SECOND / 4));
	for (struct process *process = wired.processes; process < wired.processes + wired.count; process++)
		if (process->member && !process->has_begun && !process->peer &&
		    ps_member_poll_join(process->member) == -EAGAIN)
			ps_member_join_again(process->member);
}

void wired_wait(uint64_t ns)
{
	for (uint64_t until_ns = wired.now_ns + ns; wired.now_ns < until_ns;)
		wired_move(until_ns);
}

int wired_finish(struct process *process)
{
	uint64_t until_ns = wired.now_ns + 1000 * SECOND;
	int status;

	while ((status = ps_member_poll(process->member, &process->request)) == -EINPROGRESS) {
		cr_assert_lt(wired.now_ns, until_ns, "the request hangs");
		wired_move(until_ns);
	}
	return status;
}

/* Processes */

struct ps_scheduler_config wired_config(uint32_t workers, uint32_t servers)
{
	return (struct ps_scheduler_config){.workers = workers,
	                                    .servers = servers,
	                                    .replicas = 2,
	                                    .max_workers = WIRED_RANKS,
	                                    .max_readers = WIRED_RANKS,
	                                    .timeout_ns = 100 * SECOND,
	                                    .join_timeout_ns = 60 * SECOND,
	                                    .heartbeat_timeout_ns = 10 * SECOND,
	                                    .failover_timeout_ns = SECOND,
	                                    .slow_warning_ns = 1000 * SECOND,
	                                    .checkpoints = {.timeout_ns = 100 * SECOND}};
}

static void launch(struct process *process, unsigned roles, uint32_t rank)
{
	struct ps_plan plan = {.address = "node0:7470", .hello = hello_for(roles, rank), .config = wired.config};

	plan.hello.replicas = 0;
	plan.hello.join_timeout_ns = wired.config.join_timeout_ns;
	*process = (struct process){.member = ps_member_new(&plan, NULL), .roles = roles, .is_in_use = true};
}

void wired_start_scheduler(void)
{
	wired.config.data_token[0]++;
	wired.scheduler = ps_scheduler_new(&wired.config, wired.now_ns);
	launch(&wired.own, TIL_PS_SCHEDULER, PS_ANY_RANK);
	tend_connection(&wired.own);
}

void wired_open(const struct ps_scheduler_config *config, unsigned seed)
{
	til_log_set_level(TIL_LOG_ERROR);
	wired = (struct wired){.config = *config, .now_ns = SECOND, .random = seed};
	wired_start_scheduler();
}

struct process *wired_add(unsigned roles, uint32_t rank)
{
	cr_assert_lt(wired.count, WIRED_PROCESSES);
	launch(&wired.processes[wired.count], roles, rank);
	return &wired.processes[wired.count++];
}

struct process *wired_server(uint32_t rank)
{
	return &wired.processes[rank];
}

struct process *wired_worker(uint32_t rank)
{
	return &wired.processes[wired.config.servers + rank];
}

void wired_form(void)
{
	for (uint32_t rank = 0; rank < wired.config.servers; rank++)
		wired_add(TIL_PS_SERVER, rank);
	for (uint32_t rank = 0; rank < wired.config.workers; rank++)
		wired_add(TIL_PS_WORKER, rank);
	wired_wait(SECOND);
	cr_assert_eq(ps_member_poll_start(wired_worker(0)->member), 0, "%s", wired_worker(0)->why);
}

void wired_kill(struct process *process)
{
	if (!process->member)
		return;
	ps_member_cancel(process->member, &process->request);
	ps_member_free(process->member);
	process->member = NULL;
	hang_up_on(process);
}

void wired_exit(struct process *process)
{
	ps_member_say_goodbye(process->member);
	while (carry_up(process))
		continue;
	wired_kill(process);
}

void wired_kill_scheduler(void)
{
	ps_scheduler_free(wired.scheduler);
	wired.scheduler = NULL;
	wired.disk_job = NULL;
	wired.own.peer = NULL;
	wired_kill(&wired.own);
	free(wired.own.map);
	wired.own.map = NULL;
	for (struct process *process = wired.processes; process < wired.processes + wired.count; process++) {
		bool notices = process->peer && !process->is_cut_off;

		process->peer = NULL;
		if (notices)
			hang_up_on(process);
	}
}

void wired_close(void)
{
	if (wired.scheduler)
		wired_kill_scheduler();
	for (struct process *process = wired.processes; process < wired.processes + wired.count; process++) {
		wired_kill(process);
		free(process->map);
	}
	wired.count = 0;
}
