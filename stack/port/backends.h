/* The entry point of each back end, and which of them each profile uses. */
#ifndef TILLITE_PORT_BACKENDS_H
#define TILLITE_PORT_BACKENDS_H

#include "port/port.h"

/* The one port for every peer on this host. */
port_open_fn shm_port_open;
/* UDP sockets on the endpoint's address. */
port_open_fn udp_port_open;
/* A packet socket on each device of the endpoint's interfaces. */
port_open_fn packet_ports_open;

struct profile {
	const char *name;
	port_open_fn *open;   /* Opens the network ports; NULL if the profile has none. */
	const char *fallback; /* The profile to try if `auto` chose this one and it does not open; or NULL. */
	bool uses_interfaces; /* They are on interfaces that the kernel knows. */
	bool uses_dpdk;
};

const struct profile *profile_named(const char *name);

/* Receives one metric. @p key holds only letters, digits, '_' and '/'. */
typedef void telemetry_metric_fn(void *context, const char *key, uint64_t value);
typedef void telemetry_source_fn(telemetry_metric_fn *visit, void *context);

/* Answer DPDK's telemetry queries with what @p source gives, if the profile or the settings call for that. */
int telemetry_start(const struct profile *profile, const struct til_settings *settings, telemetry_source_fn *source);

/* The DPDK back end is a module, so that a process that does not use it needs no DPDK library. It exports this. */
struct dpdk_backend {
	const char *version; /* Of tillite: the module shares private structs with the library. */
	port_open_fn *open_mlx5;
	port_open_fn *open_custom;
	/* Start DPDK if no port has, and answer its telemetry queries with what @p source gives. */
	int (*start_telemetry)(const struct til_settings *settings, telemetry_source_fn *source);
};

TIL_API extern const struct dpdk_backend til_dpdk_backend;

/* Load the module. @p need names the setting that asks for it. @return NULL on failure; til_last_error() says why. */
const struct dpdk_backend *dpdk_load(const char *need);

#endif
