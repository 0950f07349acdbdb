/* Gives an lcore a core of its own, and keeps tillite's other threads off it. */
#include "engine/engine.h"
#include "host/abstract_socket.h"
#include "host/descriptors.h"

#include <errno.h>
#include <sched.h>

static int pin_to(unsigned core)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(core, &set);
	return sched_setaffinity(0, sizeof(set), &set) ? -errno : 0;
}

bool cores_keep_clear(const struct til_settings *settings, cpu_set_t *before)
{
	uint16_t cores[TIL_MAX_CPUS];
	int count = til_host_cores(settings, -1, cores);

	if (count <= 0 || sched_getaffinity(0, sizeof(*before), before))
		return false;

	cpu_set_t housekeeping = *before;

	while (count--)
		CPU_CLR(cores[count], &housekeeping);
	return CPU_COUNT(&housekeeping) && sched_setaffinity(0, sizeof(housekeeping), &housekeeping) == 0;
}

/* @return A socket that keeps other lcores off @p core, or a negative errno if one has it. */
static int claim(unsigned core)
{
	struct sockaddr_un name;
	socklen_t length = abstract_socket_name(&name, "tillite/core/%u", core);

	return abstract_socket_bind(&name, length);
}

/* Pin to the first of @p cores that no other lcore on the host has. @p refused gets one that Linux would not allow. */
static void take_free_core(struct til_lcore *lcore, const uint16_t *cores, int count, int *refused)
{
	for (int i = 0; i < count && lcore->core.number < 0; i++) {
		/* Starting at the lcore's own index keeps the lcores in the list's order. */
		unsigned core = cores[(lcore->index + i) % count];

		if ((lcore->core.claim = claim(core)) < 0)
			continue;
		if (pin_to(core) == 0) {
			lcore->core.number = (int)core;
		} else {
			*refused = (int)core;
			fd_close(&lcore->core.claim);
		}
	}
}

static int pin(struct til_lcore *lcore)
{
	const struct til_engine *engine = lcore->engine;
	bool given = *til_settings_text(engine->settings, "cores");
	uint16_t cores[TIL_MAX_CPUS];
	int refused = -1;

	if (lcore->core.number >= 0)
		return pin_to((unsigned)lcore->core.number)
		               ? til_fail(-errno, "cannot pin to core %d: %s", lcore->core.number, strerror(errno))
		               : 0;

	int count = til_host_cores(engine->settings, engine->endpoint.numa_node, cores);

	if (count <= 0)
		return count;
	take_free_core(lcore, cores, count, &refused);
	if (lcore->core.number < 0 && given && refused >= 0)
		return til_fail(-EINVAL,
		                "%s names core %d, which is offline or outside this process's cpuset; choose another",
		                til_settings_place(engine->settings, "cores"), refused);
	if (lcore->core.number < 0) {
		til_log(TIL_LOG_WARNING, "no %s core is free for lcore %u, which will share the others",
		        given ? "listed" : "isolated", lcore->index);
		return 0;
	}

	int node = til_host_core_node(engine->settings, (unsigned)lcore->core.number);

	if (node >= 0 && engine->endpoint.numa_node >= 0 && node != engine->endpoint.numa_node)
		til_log(TIL_LOG_WARNING,
		        "core %d is on the wrong NUMA node: it is on node %d and %s on node %d; isolate cores there, "
		        "or set `cores`",
		        lcore->core.number, node, engine->ports.ports[0]->name, engine->endpoint.numa_node);
	if (!strcmp(til_settings_text(engine->settings, "idle"), "auto"))
		lcore->idle.policy = IDLE_SPIN;
	til_log(TIL_LOG_INFO, "lcore %u is on core %d", lcore->index, lcore->core.number);
	return 0;
}

int til_lcore_pin(struct til_lcore *lcore)
{
	int status = pin(lcore);

	lcore->idle.slices = slices_of_this_thread();
	return status;
}

int til_lcore_numa_node(const struct til_lcore *lcore)
{
	const struct til_engine *engine = lcore->engine;
	uint16_t cores[TIL_MAX_CPUS];

	if (lcore->core.number >= 0)
		return til_host_core_node(engine->settings, (unsigned)lcore->core.number);
	if (til_host_cores(engine->settings, engine->endpoint.numa_node, cores) > lcore->index)
		return til_host_core_node(engine->settings, cores[lcore->index]);
	return engine->endpoint.numa_node;
}
