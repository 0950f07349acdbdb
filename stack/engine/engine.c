/* An engine's life. */
#include "engine/guest.h"
#include "engine/state.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, til_engine) open_engines;

/* The child has none of the threads, and shares the rings with its parent: it must leave them alone. */
static void orphan_engines(void)
{
	struct til_engine *engine;

	LIST_FOREACH (engine, &open_engines, open) {
		engine->orphaned = true;
		inspector_forget(engine->inspector);
		for (unsigned index = 0; index < engine->lcore_count; index++)
			engine->lcores[index]->attention = engine->lcores[index]->orphaned = true;
	}
	LIST_INIT(&open_engines);
	pthread_mutex_init(&open_lock, NULL);
}

static void install_fork_handler(void)
{
	pthread_atfork(NULL, NULL, orphan_engines);
}

int engine_refuse_orphan(void)
{
	return til_fail(-ECHILD, "this engine belongs to the process that forked this one");
}

void engine_each(void (*visit)(struct til_engine *engine, void *context), void *context)
{
	struct til_engine *engine;

	pthread_mutex_lock(&open_lock);
	LIST_FOREACH (engine, &open_engines, open)
		visit(engine, context);
	pthread_mutex_unlock(&open_lock);
}

static int create_lcores(struct til_engine *engine, unsigned busy_threads)
{
	size_t size = engine->lcore_count * sizeof(*engine->bells);
	int status = engine->bells_fd = guest_memory_create("tillite-doorbells", size);

	if (status < 0)
		return status;
	if (!(engine->bells = guest_memory_map(engine->bells_fd, size)))
		return -ENOMEM;
	for (unsigned index = 0; index < engine->lcore_count; index++) {
		if ((status = lcore_create(engine, index, &engine->lcores[index])))
			return status;
		engine->lcores[index]->policy =
		        idle_choose_policy(engine->settings, RTE_MAX(busy_threads, engine->lcore_count));
	}
	return 0;
}

static int start_threads_and_ports(struct til_engine *engine)
{
	cpu_set_t callers;
	bool narrowed = cores_keep_clear(engine->settings, &callers);
	int status;

	if (!(status = ports_open(engine)) && !(status = report_open(engine)))
		status = control_start(engine);
	if (narrowed)
		sched_setaffinity(0, sizeof(callers), &callers);
	return status;
}

static int build(struct til_engine *engine, const struct til_engine_options *options)
{
	char address[TIL_ADDRESS_TEXT_MAX];
	int status;

	snprintf(engine->name, sizeof(engine->name), "%s",
	         options->name ? options->name : program_invocation_short_name);
	engine->lcore_count = options->lcores ? options->lcores : 1;
	engine->bells_fd = engine->site.listener = engine->site.port_socket = -1;
	pthread_mutex_init(&engine->peers.lock, NULL);
	pthread_mutex_init(&engine->neighbours.lock, NULL);
	if ((status = til_settings_copy(options->settings, &engine->settings)) ||
	    (status = site_open(&engine->site, engine->settings)) ||
	    (status = create_lcores(engine, options->busy_threads_on_host)))
		return status;
	snprintf(engine->card, sizeof(engine->card), "%s host=%016" PRIx64,
	         til_address_format(&engine->site.address, address), engine->site.host);
	return start_threads_and_ports(engine);
}

static void take_apart(struct til_engine *engine)
{
	control_stop(engine);
	if (engine->inspector)
		inspector_close(engine->inspector);
	site_close(&engine->site);
	peers_close(engine);
	ports_close(engine);
	for (unsigned index = 0; index < engine->lcore_count; index++)
		lcore_destroy(engine->lcores[index]);
	if (engine->bells)
		munmap(engine->bells, engine->lcore_count * sizeof(*engine->bells));
	guest_close(&engine->bells_fd);
	til_settings_free(engine->settings);
	free(engine);
}

int til_engine_open(const struct til_engine_options *given, struct til_engine **opened)
{
	static pthread_once_t fork_handler = PTHREAD_ONCE_INIT;
	struct til_engine_options options;
	int status = til_options_copy(&options, sizeof(options), given, "til_engine_options");

	*opened = NULL;
	if (status)
		return status;
	if (options.lcores > TIL_MAX_LCORES)
		return til_fail(-EINVAL, "an engine has at most %d lcores, not %u", TIL_MAX_LCORES, options.lcores);

	struct til_engine *engine = calloc(1, sizeof(*engine));

	if (!engine)
		return til_fail(-ENOMEM, "out of memory for an engine");
	if ((status = build(engine, &options))) {
		char cause[TIL_ERROR_MAX];

		snprintf(cause, sizeof(cause), "%s", til_last_error());
		take_apart(engine);
		return til_fail(status, "%s", cause);
	}
	pthread_once(&fork_handler, install_fork_handler);
	pthread_mutex_lock(&open_lock);
	LIST_INSERT_HEAD(&open_engines, engine, open);
	pthread_mutex_unlock(&open_lock);
	*opened = engine;
	return 0;
}

void til_engine_close(struct til_engine *engine)
{
	if (!engine || engine->orphaned)
		return;
	pthread_mutex_lock(&open_lock);
	LIST_REMOVE(engine, open);
	pthread_mutex_unlock(&open_lock);
	take_apart(engine);
}

struct til_lcore *til_engine_lcore(struct til_engine *engine, unsigned index)
{
	return index < engine->lcore_count ? engine->lcores[index] : NULL;
}

const struct til_address *til_engine_address(const struct til_engine *engine)
{
	return &engine->site.address;
}

const char *til_engine_card(const struct til_engine *engine)
{
	return engine->card;
}
