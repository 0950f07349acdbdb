/* Tails under load: a sweep pushes to each row once and reads it back, under a stream of urgent requests. */
#include "systems/systems.h"
#include "workloads/rows.h"

#include <pthread.h>
#include <stdlib.h>
#include <tillite/attach.h>
#include <tillite/ps_checkpoint.h>
#include <tillite/settings.h>
#include <unistd.h>

#define EVICTING_TABLE (TABLE + 1)
#define NEW_TABLES 8
#define NEW_TABLE_BYTES (64 * MiB)
#define SCRAPE_GAP_US 10000
#define JOIN_GAP_US 200000
/* A row's bytes: an id, the values and Adagrad's sums. */
#define ROW_OWN_BYTES (sizeof(uint64_t) + 2 * ROW_LENGTH * sizeof(float))
#define IN_FLIGHT 2
#define AN_HOUR_NS (3600000 * MILLISECOND)
/* The machine counts as settled after QUIET_NS without a stall of STALL_NS. */
#define STALL_NS MILLISECOND
#define QUIET_NS (3000 * MILLISECOND)
#define LONGEST_SETTLING_NS (35000 * MILLISECOND)

static struct batch batches[IN_FLIGHT];
static unsigned table = TABLE;

static unsigned describe_with_eviction(struct til_ps_table_options *tables)
{
	describe_rows(tables);
	tables[EVICTING_TABLE] = tables[TABLE];
	tables[EVICTING_TABLE].flags |= TIL_PS_EVICT;
	tables[EVICTING_TABLE].memory_limit = row_count() / 10 * ROW_OWN_BYTES;
	return EVICTING_TABLE + 1;
}

static void set_gradients(void)
{
	for (struct batch *batch = batches; batch < batches + IN_FLIGHT; batch++)
		for (unsigned i = 0; i < BATCH_IDS; i++)
			set_gradient(batch->gradients[i], 1);
}

/* A virtual machine stalls for seconds while its host takes back the gigabytes that an earlier job has freed. */
static void let_machine_settle(void)
{
	uint64_t began = til_clock_ns(), stalled = began;

	for (uint64_t now = began; !node.is_short && now - stalled < QUIET_NS && now - began < LONGEST_SETTLING_NS;) {
		uint64_t before = now;

		now = til_clock_ns();
		if (now - before > STALL_NS)
			stalled = now;
	}
}

static struct {
	uint64_t next, end;
	float moved; /* Where each row should then be. */
} sweep;

static atomic_bool sweep_is_over;
static _Atomic uint64_t load_ended_ns;

static bool keep_sweeping(void)
{
	bool busy = false;

	for (struct batch *batch = batches; batch < batches + IN_FLIGHT; batch++) {
		if (batch->request.id_count && !request_is_done(&batch->request)) {
			busy = true;
			continue;
		}
		for (size_t i = 0; i < batch->request.id_count; i++)
			check_row(batch->pulled[i], sweep.moved);
		if (aim(batch, table, TIL_PS_PUSH_PULL, name_rows(batch, &sweep.next, sweep.end))->id_count) {
			request_start(&batch->request);
			busy = true;
		}
	}
	return busy;
}

static void report_tail(const char *phase, const struct til_histogram *times)
{
	static const struct {
		const char *name;
		double quantile;
	} points[] = {{"p50", 0.5}, {"p99", 0.99}, {"p99.9", 0.999}, {"max", 1}};
	char name[32];

	for (unsigned i = 0; i < COUNT_OF(points); i++) {
		snprintf(name, sizeof(name), "%s-%s", phase, points[i].name);
		report_quantile(name, times, points[i].quantile);
	}
}

static void grow(void)
{
	double empty = process_memory(node.server_pid), per_row = 0;
	const struct til_histogram *times = NULL;
	uint64_t elapsed = 0;
	char name[32];

	sweep.moved = -LEARNING_RATE;
	for (sweep.end = row_count() / 10; sweep.end <= row_count(); sweep.end *= 10) {
		uint64_t began = til_clock_ns();

		times = small_open_loop(AN_HOUR_NS, keep_sweeping);
		elapsed += til_clock_ns() - began;
		per_row = (process_memory(node.server_pid) - empty) / sweep.end;
		snprintf(name, sizeof(name), "time/row-at-%gM", sweep.end / 1e6);
		node_metric(name, "ns", (double)elapsed / sweep.end);
		snprintf(name, sizeof(name), "memory/row-at-%gM", sweep.end / 1e6);
		node_metric(name, "bytes", per_row);
	}
	node_metric("memory/row-bytes", "ratio", per_row / ROW_OWN_BYTES);
	report_tail("growth", times);
}

static void *save(void *unused)
{
	node_check(til_ps_checkpoint_begin(tillite_handle()));
	node_check(til_ps_checkpoint_wait(tillite_handle()));
	load_ended_ns = til_clock_ns();
	return unused;
}

static bool keep_sweeping_under_load(void)
{
	if (load_ended_ns)
		sweep.end = sweep.next;
	return keep_sweeping() || !load_ended_ns;
}

/* After this sweep, each row has had @pushes gradients of 1. */
static void begin_sweep(unsigned pushes)
{
	sweep.next = 0;
	sweep.end = row_count();
	sweep.moved -= LEARNING_RATE / sqrtf(pushes);
}

static void *scrape(void *unused)
{
	struct til_process *processes, *server;
	int count = node_check(til_process_list(&processes));

	for (server = processes; server < processes + count && server->pid != node.server_pid;)
		server++;
	if (server == processes + count)
		node_die("the server's metrics cannot be found");
	for (struct til_figures *figures; !sweep_is_over; usleep(SCRAPE_GAP_US)) {
		node_check(til_figures_read(server, &figures));
		til_figures_free(figures);
	}
	free(processes);
	return unused;
}

static void *make_tables(void *unused)
{
	for (unsigned i = 0; i < NEW_TABLES && !sweep_is_over; i++) {
		struct til_ps_table_options options = summing_table(NEW_TABLE_BYTES / sizeof(float));
		struct til_ps_table *made;
		char name[16];

		snprintf(name, sizeof(name), "new%u", i);
		options.name = name;
		node_check(til_ps_table_open(tillite_handle(), &options, &made));
	}
	return unused;
}

static void sweep_beside(const char *phase, void *(*load)(void *unused), bool (*meanwhile)(void))
{
	pthread_t thread;

	sweep_is_over = false;
	if (pthread_create(&thread, NULL, load, NULL))
		node_die("cannot start a thread");
	report_tail(phase, small_open_loop(AN_HOUR_NS, meanwhile));
	sweep_is_over = true;
	pthread_join(thread, NULL);
}

static void sweep_untimed(uint64_t end)
{
	sweep.end = end;
	small_open_loop(AN_HOUR_NS, keep_sweeping);
}

/* As sweep_beside(), for a load that ends by itself and sets load_ended_ns. Returns the seconds that it took. */
static double sweep_during(const char *phase, void *(*load)(void *unused))
{
	uint64_t began = til_clock_ns();

	load_ended_ns = 0;
	sweep_beside(phase, load, keep_sweeping_under_load);
	sweep_untimed(row_count());
	return (load_ended_ns - began) / 1e9;
}

/* The table holds fewer than a tenth of the rows, so once those are made, every new one evicts another. */
static void evict(void)
{
	table = EVICTING_TABLE;
	sweep.next = 0;
	sweep.moved = -LEARNING_RATE;
	sweep_untimed(row_count() / 10);
	sweep.end = row_count() / 2;
	report_tail("eviction", small_open_loop(AN_HOUR_NS, keep_sweeping));
}

static void measure_growth(uint64_t duration_ns)
{
	(void)duration_ns;
	let_machine_settle();
	grow();
	begin_sweep(2);
	report_tail("steady", small_open_loop(AN_HOUR_NS, keep_sweeping));
	begin_sweep(3);
	sweep_beside("scrape", scrape, keep_sweeping);
	begin_sweep(4);
	node_metric("checkpoint-time", "s", sweep_during("checkpoint", save));
	begin_sweep(5);
	sweep_beside("new-table", make_tables, keep_sweeping);
	evict();
}

/* A resumed, elastic job. It restores a table when that is first opened, and takes in workers at any time. */

static struct til_ps_table *open_saved_table(void)
{
	struct til_ps_table_options options = node.tables[TABLE];
	struct til_ps_table *opened;

	options.name = "saved";
	node_check(til_ps_table_open(tillite_handle(), &options, &opened));
	return opened;
}

static void save_and_resume(void)
{
	struct til_ps_table *saved = open_saved_table();

	set_gradients();
	for (uint64_t next = 0; next < row_count();) {
		size_t count = name_rows(batches, &next, row_count());

		node_check(til_ps_push_rows(saved, batches->ids, count, batches->gradients));
	}
	node_check(til_ps_checkpoint(tillite_handle()));
	tillite_resume();
}

static void *restore(void *unused)
{
	open_saved_table();
	load_ended_ns = til_clock_ns();
	return unused;
}

static void *join_and_leave(void *unused)
{
	struct til_settings *settings;

	node_check(til_settings_load(NULL, NULL, &settings));
	node_check(til_settings_set(settings, "rank", "1"));
	for (struct til_ps *ps; !sweep_is_over; usleep(JOIN_GAP_US)) {
		node_check(til_ps_open(&(struct til_ps_options){sizeof(struct til_ps_options), settings}, &ps));
		node_check(til_ps_close(ps));
	}
	til_settings_free(settings);
	return unused;
}

static void measure_resumed(uint64_t duration_ns)
{
	(void)duration_ns;
	begin_sweep(1);
	sweep_untimed(row_count());
	let_machine_settle();
	begin_sweep(2);
	report_tail("steady", small_open_loop(AN_HOUR_NS, keep_sweeping));
	begin_sweep(3);
	sweep_beside("join", join_and_leave, keep_sweeping);
	begin_sweep(4);
	node_metric("restore-time", "s", sweep_during("restore", restore));
	node_check(til_ps_pull_rows(open_saved_table(), &(uint64_t){id_of(row_count() - 1)}, 1, batches->pulled));
	check_row(batches->pulled[0], -LEARNING_RATE);
}

const struct workload growth_workload = {describe_with_eviction, set_gradients, measure_growth, .uses_urgent = true};
const struct workload resumed_workload = {describe_rows, save_and_resume, measure_resumed, .uses_urgent = true};
