/* Tillite as a user serves a model: a reader against `tillite-server --serve`. */
#include "process.h"
#include "systems/systems.h"
#include "tables.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <tillite/ps_checkpoint.h>
#include <tillite/ps_reader.h>
#include <unistd.h>

#define PATH_SIZE 160

static struct til_ps *reader;
static struct til_ps_table *served;

static void launch(void)
{
	tillite_system.launch();
}

static void serve(void)
{
	process_exec((const char *[]){"tillite-server", "--serve", "--checkpoint-dir", node_path("served"), NULL});
}

/* A job of this process alone saves each version of the table as a checkpoint, in the folder "saved". */
static void save_versions(unsigned count)
{
	static struct batch batch;
	struct til_ps_table_options options = summing_table(0);
	struct til_settings *settings;
	struct til_ps_table *table;
	struct til_ps *job;
	const char *const alone[][2] = {{"scheduler", ""}, {"servers", "0"},   {"profile", "local"},
	                                {"interface", ""}, {"idle", "shared"}, {"checkpoint-dir", node_path("saved")}};

	node_check(til_settings_load(NULL, NULL, &settings));
	for (unsigned i = 0; i < COUNT_OF(alone); i++)
		node_check(til_settings_set(settings, alone[i][0], alone[i][1]));
	node_check(til_ps_open(&(struct til_ps_options){sizeof(struct til_ps_options), settings}, &job));
	til_settings_free(settings);
	options.name = "rows";
	options.row_length = ROW_LENGTH;
	node_check(til_ps_table_open(job, &options, &table));
	for (unsigned version = 0; version < count; version++) {
		for (uint64_t next = 0; next < row_count();) {
			size_t rows = describe_lookup_rows(&batch, &next, version);
			struct til_ps_request *set;

			node_check(til_ps_start_rows(table, TIL_PS_SET, batch.ids, rows, batch.gradients, NULL, NULL,
			                             &set));
			node_check(til_ps_wait(set));
		}
		node_check(til_ps_checkpoint(job));
	}
	node_check(til_ps_close(job));
}

static void move_checkpoint(unsigned number, const char *from, const char *to)
{
	char old_path[PATH_SIZE], new_path[PATH_SIZE];

	mkdir(node_path(to), 0700);
	snprintf(old_path, sizeof(old_path), "%s/%s/checkpoint-%06u", node.folder, from, number);
	snprintf(new_path, sizeof(new_path), "%s/%s/checkpoint-%06u", node.folder, to, number);
	if (rename(old_path, new_path))
		node_die("cannot move %s: %s", old_path, strerror(errno));
}

/* The server loads the newest checkpoint in its folder, which is the first whenever the second is away. */
static void serve_version(unsigned version)
{
	move_checkpoint(2, version ? "saved" : "served", version ? "served" : "saved");
}

static void open_reader(void)
{
	save_versions(node.bench_case->reloads ? 2 : 1);
	move_checkpoint(1, "saved", "served");
	node_check(
	        til_ps_open(&(struct til_ps_options){sizeof(struct til_ps_options), .roles = TIL_PS_READER}, &reader));
	node_check(til_ps_table_find(reader, "rows", 0, &served));
}

static void call(struct request *request)
{
	node_check(til_ps_pull_rows(served, request->ids, request->id_count, request->result));
}

static void close_reader(void)
{
	node_check(til_ps_close(reader));
}

const struct system reader_system = {
        "tillite",
        .launch = launch,
        .serve = serve,
        .connect = open_reader,
        .call = call,
        .serve_version = serve_version,
        .close = close_reader,
};
