/* Opening and closing an engine, and keeping a forked child away from its parent's. */
#include "engine/engine.h"
#include "host/descriptors.h"
#include "host/shared_memory.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, til_engine) open_engines;

/* The child has none of the threads, and shares the rings with its parent: it must leave them alone. */
static void mark_inherited(void)
{
	struct til_engine *engine;

	LIST_FOREACH (engine, &open_engines, open) {
		engine->inherited = true;
		inspector_forget(engine->inspector);
		for (unsigned index = 0; index < engine->lcore_count; index++)
			engine->lcores[index]->ports.has_news = engine->lcores[index]->inherited = true;
	}
	LIST_INIT(&open_engines);
	pthread_mutex_init(&open_lock, NULL);
}

static void install_fork_handler(void)
{
	pthread_atfork(NULL, NULL, mark_inherited);
}

int engine_refuse_inherited(void)
{
	return til_fail(-ECHILD, "this engine belongs to the process that forked this one");
}

void engine_each_metric(telemetry_metric_fn *visit, void *context)
{
	struct til_engine *engine;

	pthread_mutex_lock(&open_lock);
	LIST_FOREACH (engine, &open_engines, open)
		inspector_each_figure(engine->inspector, visit, context);
	pthread_mutex_unlock(&open_lock);
}

static int create_lcores(struct til_engine *engine, unsigned busy_threads)
{
	size_t size = engine->lcore_count * sizeof(*engine->port_config.doorbells);
	int status = engine->port_config.doorbells_fd = shared_memory_create(DOORBELLS_NAME, size);

	if (status < 0)
		return status;
	if (!(engine->port_config.doorbells = shared_memory_map(engine->port_config.doorbells_fd, size)))
		return -ENOMEM;
	for (unsigned index = 0; index < engine->lcore_count; index++) {
		if ((status = lcore_create(engine, index, &engine->lcores[index])))
			return status;
		engine->lcores[index]->idle.policy =
		        idle_choose_policy(engine->settings, (unsigned)til_max(busy_threads, engine->lcore_count));
	}
	return 0;
}

static int start_threads_and_ports(struct til_engine *engine, int metrics_socket)
{
	cpu_set_t callers;
	bool narrowed = cores_keep_clear(engine->settings, &callers);
	int status;

	if (!(status = ports_open(engine)) && !(status = metrics_open(engine, metrics_socket)))
		status = control_start(engine);
	if (narrowed)
		sched_setaffinity(0, sizeof(callers), &callers);
	return status;
}

/* @p profile is NULL for the one that the settings choose. */
static int build(struct til_engine *engine, const struct til_engine_options *options, const char *profile)
{
	int status;

	snprintf(engine->endpoint.name, sizeof(engine->endpoint.name), "%s",
	         options->name ? options->name : program_invocation_short_name);
	engine->lcore_count = options->lcores ? options->lcores : 1;
	engine->port_config.doorbells_fd = engine->endpoint.listener = engine->endpoint.port_socket = -1;
	engine->control.epoll = engine->control.wake_fd = -1;
	pthread_mutex_init(&engine->neighbours.lock, NULL);
	if ((status = til_settings_copy(options->settings, &engine->settings)))
		return status;
	if (options->shares_address && (status = endpoint_share_address(&engine->endpoint, engine->settings)))
		return status;
	engine->profile = profile_named(profile ? profile : til_host_profile(engine->settings));
	engine->port_config.settings = engine->settings;
	engine->port_config.endpoint = &engine->endpoint;
	engine->port_config.lcores = engine->lcore_count;
	if ((status = endpoint_open(&engine->endpoint, engine->profile, engine->settings)) ||
	    (status = create_lcores(engine, options->busy_threads_on_host)))
		return status;
	reach_write_locator(engine);
	return start_threads_and_ports(engine, options->metrics_socket);
}

static void destroy(struct til_engine *engine)
{
	control_stop(engine);
	if (engine->inspector)
		inspector_close(engine->inspector);
	endpoint_close(&engine->endpoint);
	ports_close(engine);
	for (unsigned index = 0; index < engine->lcore_count; index++)
		lcore_destroy(engine->lcores[index]);
	if (engine->port_config.doorbells)
		munmap(engine->port_config.doorbells, engine->lcore_count * sizeof(*engine->port_config.doorbells));
	fd_close(&engine->port_config.doorbells_fd);
	til_settings_free(engine->settings);
	free(engine);
}

static const char *fallback_of(const struct til_engine *engine)
{
	bool is_auto = engine->profile && !strcmp(til_settings_text(engine->settings, "profile"), "auto");

	return is_auto && til_host_kernel_can_route(engine->settings) ? engine->profile->fallback : NULL;
}

static int create(const struct til_engine_options *options, struct til_engine **created)
{
	char cause[TIL_ERROR_MAX];

	for (const char *profile = NULL;;) {
		struct til_engine *engine = calloc(1, sizeof(*engine));
		int status = engine ? build(engine, options, profile) : -ENOMEM;

		if (!engine)
			return til_fail(status, "out of memory for an engine");
		if (!status) {
			*created = engine;
			return 0;
		}
		snprintf(cause, sizeof(cause), "%s", til_last_error());
		if ((profile = fallback_of(engine)))
			til_log(TIL_LOG_WARNING, "using the %s profile, which is slower than %s, because: %s", profile,
			        engine->profile->name, cause);
		destroy(engine);
		if (!profile)
			return til_fail(status, "%s", cause);
	}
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
	if (options.shares_address && options.lcores > 1)
		return til_fail(-EINVAL, "an engine that shares its address has one lcore, not %u", options.lcores);
	til_reserve_standard_descriptors();
	if ((status = create(&options, opened)))
		return status;
	pthread_once(&fork_handler, install_fork_handler);
	pthread_mutex_lock(&open_lock);
	LIST_INSERT_HEAD(&open_engines, (*opened), open);
	pthread_mutex_unlock(&open_lock);
	return 0;
}

void til_engine_close(struct til_engine *engine)
{
	if (!engine || engine->inherited)
		return;
	pthread_mutex_lock(&open_lock);
	LIST_REMOVE(engine, open);
	pthread_mutex_unlock(&open_lock);
	destroy(engine);
}

struct til_lcore *til_engine_lcore(struct til_engine *engine, unsigned index)
{
	return index < engine->lcore_count ? engine->lcores[index] : NULL;
}

const struct til_address *til_engine_address(const struct til_engine *engine)
{
	return &engine->endpoint.address;
}

const char *til_engine_card(const struct til_engine *engine)
{
	return engine->locator;
}
