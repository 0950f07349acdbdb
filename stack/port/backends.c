#include "port/backends.h"

#include <assert.h>
#include <errno.h>

static int open_mlx5(const struct port_config *config, struct port_list *list)
{
	const struct dpdk_backend *dpdk = dpdk_load("the mlx5 profile");

	return dpdk ? dpdk->open_mlx5(config, list) : -ENOTSUP;
}

static int open_custom(const struct port_config *config, struct port_list *list)
{
	const struct dpdk_backend *dpdk = dpdk_load("the custom profile");

	return dpdk ? dpdk->open_custom(config, list) : -ENOTSUP;
}

static const struct profile profiles[] = {
        {"local"},
        {"udp", udp_port_open, .uses_interfaces = true},
        {"kernel", packet_ports_open, .uses_interfaces = true},
        {"mlx5", open_mlx5, .fallback = "udp", .uses_interfaces = true, .uses_dpdk = true},
        {"custom", open_custom, .uses_dpdk = true},
};

const struct profile *profile_named(const char *name)
{
	const struct profile *profile = profiles;

	while (strcmp(profile->name, name) != 0) {
		profile++;
		assert(profile < profiles + sizeof(profiles) / sizeof(*profiles));
	}
	return profile;
}

/* With a DPDK port, `eal-args` can turn telemetry on too, so the queries are always answered. */
int telemetry_start(const struct profile *profile, const struct til_settings *settings, telemetry_source_fn *source)
{
	if (!profile->uses_dpdk && !til_settings_number(settings, "telemetry"))
		return 0;

	const struct dpdk_backend *dpdk = dpdk_load("the setting `telemetry`");

	return dpdk ? dpdk->start_telemetry(settings, source) : -ENOTSUP;
}
