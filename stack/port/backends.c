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
        {"kernel", packet_ports_open, .uses_interfaces = true},
        {"mlx5", open_mlx5, .uses_interfaces = true, .uses_dpdk = true},
        {"custom", open_custom, .uses_dpdk = true},
};

const struct profile *profile_chosen(const struct til_settings *settings)
{
	const char *name = til_host_profile(settings);
	const struct profile *profile = profiles;

	while (strcmp(profile->name, name) != 0) {
		profile++;
		assert(profile < profiles + sizeof(profiles) / sizeof(*profiles));
	}
	return profile;
}
