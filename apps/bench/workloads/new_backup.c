/* The tail of urgent requests during sweeps, while one of two servers copies all the rows to the other. */
#include "process.h"
#include "systems/cluster.h"
#include "workloads/sweep.h"

#include <pthread.h>
#include <unistd.h>

#define OLD_SERVER 0
#define NEW_SERVER 1
#define SHARDS 4
#define BACKUP_CURRENT 3 /* A value of ps_shard_backup_state. */
#define WATCH_GAP_US 200000
#define COPY_TIMEOUT_NS (120000 * MILLISECOND)

static atomic_bool is_watching;
static _Atomic uint64_t copied_ns;
static uint64_t steady_ends_ns;

/* Of the shards whose primary it is. */
static struct figure_total backups_of(unsigned server)
{
	return process_figure(cluster_server(server), "ps_shard_backup_state", BACKUP_CURRENT);
}

/* The scheduler moves a primary to the new server only after every shard has a current backup. */
static bool is_copied(void)
{
	struct figure_total backups = backups_of(OLD_SERVER);

	return backups.equal == SHARDS || backups.count < SHARDS;
}

static bool is_balanced(void)
{
	return backups_of(OLD_SERVER).equal == SHARDS / 2 && backups_of(NEW_SERVER).equal == SHARDS / 2;
}

static void sleep_until_next_look(uint64_t began)
{
	if (til_clock_ns() - began > COPY_TIMEOUT_NS)
		node_die("the new server has not got its shards in %ju s", COPY_TIMEOUT_NS / 1000 / MILLISECOND);
	usleep(WATCH_GAP_US);
}

static void *watch(void *unused)
{
	for (uint64_t began = til_clock_ns(); is_watching; sleep_until_next_look(began))
		if (is_copied() && !copied_ns)
			copied_ns = til_clock_ns();
	return unused;
}

static void sweep_on(void)
{
	if (!sweep_continue())
		sweep_begin(TABLE);
}

static bool sweep_until_copied(void)
{
	sweep_on();
	return !copied_ns;
}

static bool sweep_until_steady_ends(void)
{
	sweep_on();
	return til_clock_ns() < steady_ends_ns;
}

/* Reading metrics takes time from both cores, so the baseline is watched too. */
static void measure_tail(bool (*meanwhile)(void))
{
	pthread_t watcher;

	is_watching = true;
	if (pthread_create(&watcher, NULL, watch, NULL))
		node_die("cannot start a thread");
	sweep_begin(TABLE);

	const struct til_histogram *times = sweep_run(meanwhile);

	node_quantile("p50", times, 0.5);
	node_quantile("p99", times, 0.99);
	node_quantile("p99.9", times, 0.999);
	sweep_run(sweep_continue);
	is_watching = false;
	pthread_join(watcher, NULL);
}

static void sweep_untimed(void)
{
	sweep_begin(TABLE);
	sweep_run(sweep_continue);
}

static void measure(uint64_t duration_ns)
{
	(void)duration_ns;
	node.system->launch();
	node.system->connect();
	/* While it is empty: the death of a large process makes a virtual machine stall for long. */
	cluster_kill_server(NEW_SERVER);
	sweep_untimed();
	if (is_copied())
		node_die("the remaining server does not hold %d shards that lack a backup", SHARDS);
	let_machine_settle();

	uint64_t began = til_clock_ns();

	cluster_start_server(NEW_SERVER);
	measure_tail(sweep_until_copied);
	node_metric("copy-time", "s", (copied_ns - began) / 1e9);
	while (!is_balanced())
		sleep_until_next_look(began);
	let_machine_settle();
	node.baseline = "steady";
	/* For as long as the copy took, so that both meet as many of the machine's own stalls. */
	steady_ends_ns = til_clock_ns() + (copied_ns - began);
	measure_tail(sweep_until_steady_ends);
	node.baseline = NULL;

	/* Check every row of the copy. */
	cluster_kill_server(OLD_SERVER);
	sweep_untimed();
	node.system->close();
}

const struct workload new_backup_workload = {describe_rows, .round = measure, .uses_urgent = true};
