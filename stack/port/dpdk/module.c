/* What the module exports, and the answers to DPDK's telemetry queries. */
#include "port/backends.h"
#include "port/dpdk/port.h"

#include <rte_telemetry.h>
#include <rte_version.h>

#if RTE_VERSION < RTE_VERSION_NUM(23, 3, 0, 0)
#define rte_tel_data_add_dict_uint rte_tel_data_add_dict_u64
#endif

static telemetry_source_fn *each_metric;

struct query {
	const char *prefix;
	struct rte_tel_data *answer;
};

static void add_metric(void *context, const char *key, uint64_t value)
{
	const struct query *query = context;

	if (!query->prefix || !strncmp(key, query->prefix, strlen(query->prefix)))
		rte_tel_data_add_dict_uint(query->answer, key, value);
}

static int answer_query(const char *command, const char *prefix, struct rte_tel_data *answer)
{
	(void)command;
	rte_tel_data_start_dict(answer);
	each_metric(add_metric, &(struct query){prefix, answer});
	return 0;
}

static int start_telemetry(const struct til_settings *settings, telemetry_source_fn *source)
{
	eal_lock();

	int status = eal_start(settings, &(struct eal_needs){.mode = EAL_VIRTUAL, .numa_node = -1});

	if (!status && !each_metric) {
		each_metric = source;
		rte_telemetry_register_cmd("/tillite/metrics", answer_query,
		                           "Returns tillite's figures. Parameter: a name prefix");
	}
	eal_unlock();
	return status;
}

const struct dpdk_backend til_dpdk_backend = {TILLITE_VERSION, mlx5_ports_open, custom_ports_open, start_telemetry};
