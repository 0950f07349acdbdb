/* The tails of urgent requests during a sweep, while the server also does other work. */
#include "process.h"
#include "systems/systems.h"
#include "workloads/sweep.h"

#include <pthread.h>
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

static atomic_bool sweep_is_over;
static _Atomic uint64_t load_ended_ns;

static unsigned describe_with_eviction(struct til_ps_table_options *tables)
{
	describe_rows(tables);
	tables[EVICTING_TABLE] = tables[TABLE];
	tables[EVICTING_TABLE].flags |= TIL_PS_EVICT;
	tables[EVICTING_TABLE].memory_limit = row_count() / 10 * ROW_OWN_BYTES;
	return EVICTING_TABLE + 1;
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
		node_quantile(name, times, points[i].quantile);
	}
}

static void grow(void)
{
	double empty = process_memory(node.server_pid), per_row = 0;
	const struct til_histogram *times = NULL;
	uint64_t elapsed = 0;
	char name[32];

	sweep_begin(TABLE);
	for (uint64_t rows = row_count() / 10; rows <= row_count(); rows *= 10) {
		uint64_t began = til_clock_ns();

		sweep_limit(rows);
		times = sweep_run(sweep_continue);
		elapsed += til_clock_ns() - began;
		per_row = (process_memory(node.server_pid) - empty) / rows;
		snprintf(name, sizeof(name), "time/row-at-%gM", rows / 1e6);
		node_metric(name, "ns", (double)elapsed / rows);
		snprintf(name, sizeof(name), "memory/row-at-%gM", rows / 1e6);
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

static bool continue_under_load(void)
{
	if (load_ended_ns)
		sweep_limit(0);
	return sweep_continue() || !load_ended_ns;
}

static void *scrape(void *unused)
{
	struct til_process server = process_find(node.server_pid);

	for (struct til_figures *figures; !sweep_is_over; usleep(SCRAPE_GAP_US)) {
		node_check(til_figures_read(&server, &figures));
		til_figures_free(figures);
	}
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
	report_tail(phase, sweep_run(meanwhile));
	sweep_is_over = true;
	pthread_join(thread, NULL);
}

static void sweep_untimed(uint64_t end)
{
	sweep_limit(end);
	sweep_run(sweep_continue);
}

/* As sweep_beside(), for a load that ends by itself and sets load_ended_ns. Returns the seconds that it took. */
static double sweep_during(const char *phase, void *(*load)(void *unused))
{
	uint64_t began = til_clock_ns();

	load_ended_ns = 0;
	sweep_beside(phase, load, continue_under_load);
	sweep_untimed(row_count());
	return (load_ended_ns - began) / 1e9;
}

/* The table holds fewer than a tenth of the rows, so once those are made, every new one evicts another. */
static void evict(void)
{
	sweep_begin(EVICTING_TABLE);
	sweep_untimed(row_count() / 10);
	sweep_limit(row_count() / 2);
	report_tail("eviction", sweep_run(sweep_continue));
}

static void measure_growth(uint64_t duration_ns)
{
	(void)duration_ns;
	let_machine_settle();
	grow();
	sweep_begin(TABLE);
	report_tail("steady", sweep_run(sweep_continue));
	sweep_begin(TABLE);
	sweep_beside("scrape", scrape, sweep_continue);
	sweep_begin(TABLE);
	node_metric("checkpoint-time", "s", sweep_during("checkpoint", save));
	sweep_begin(TABLE);
	sweep_beside("new-table", make_tables, sweep_continue);
	evict();
}

/* A resumed, elastic job. It restores a table when that is first opened, and takes in workers at any time. */

static struct batch batch;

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

	set_gradients(&batch, 1);
	for (uint64_t next = 0; next < row_count();) {
		size_t count = name_rows(&batch, &next, row_count());

		node_check(til_ps_push_rows(saved, batch.ids, count, batch.gradients));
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
	sweep_begin(TABLE);
	sweep_untimed(row_count());
	let_machine_settle();
	sweep_begin(TABLE);
	report_tail("steady", sweep_run(sweep_continue));
	sweep_begin(TABLE);
	sweep_beside("join", join_and_leave, sweep_continue);
	sweep_begin(TABLE);
	node_metric("restore-time", "s", sweep_during("restore", restore));
	node_check(til_ps_pull_rows(open_saved_table(), &(uint64_t){id_of(row_count() - 1)}, 1, batch.pulled));
	check_row(batch.pulled[0], -LEARNING_RATE);
}

const struct workload growth_workload = {describe_with_eviction, .round = measure_growth, .uses_urgent = true};
const struct workload resumed_workload = {describe_rows, save_and_resume, measure_resumed, .uses_urgent = true};
