/* The offloads and the buffer that the udp profile's speed depends on. It is right without them, so these are notes. */
#include "doctor/checks.h"

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum {
	MOST_FEATURES = 256
};

static bool ask_ethtool(int fd, const char *interface, void *command)
{
	struct ifreq request = {.ifr_data = command};

	snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", interface);
	return ioctl(fd, SIOCETHTOOL, &request) == 0;
}

/* @p name is as the kernel has it. @return Whether the feature is on, or -1 if the kernel does not say. */
static int read_feature(int fd, const char *interface, const char *name)
{
	struct ethtool_gstrings *names = calloc(1, sizeof(*names) + (size_t)MOST_FEATURES * ETH_GSTRING_LEN);
	struct ethtool_gfeatures *states = calloc(1, sizeof(*states) + MOST_FEATURES / 32 * sizeof(*states->features));
	int found = -1;

	if (names && states) {
		*names = (struct ethtool_gstrings){.cmd = ETHTOOL_GSTRINGS, .string_set = ETH_SS_FEATURES};
		*states = (struct ethtool_gfeatures){.cmd = ETHTOOL_GFEATURES, .size = MOST_FEATURES / 32};
		/* The first call gives the number of words of features, and the second takes no limit. */
		if (ask_ethtool(fd, interface, states) && states->size <= MOST_FEATURES / 32 &&
		    ask_ethtool(fd, interface, names))
			for (unsigned i = 0; i < names->len; i++)
				if (!strncmp((char *)names->data + (size_t)i * ETH_GSTRING_LEN, name, ETH_GSTRING_LEN))
					found = states->features[i / 32].active >> i % 32 & 1;
	}
	free(names);
	free(states);
	return found;
}

static void check_offload(const struct host_check *host, int fd, const char *check, int option, const char *feature,
                          const char *without)
{
	const char *interface = host->machine->interfaces[0].name;
	int is_on = read_feature(fd, interface, feature);

	if (setsockopt(fd, SOL_UDP, option, &(int){0}, sizeof(int)))
		report(host->findings, check, VERDICT_NOTE,
		       "this kernel's UDP sockets lack the offload, which is much slower but still right",
		       "run Linux 5.0 or later");
	else if (is_on < 0)
		report(host->findings, check, VERDICT_SKIPPED, text_of("%s does not list its offloads", interface),
		       NULL);
	else if (is_on)
		report(host->findings, check, VERDICT_OK, text_of("%s is on in %s", feature, interface), NULL);
	else
		report(host->findings, check, VERDICT_NOTE,
		       text_of("%s is off in %s, so %s, which is slower but still right", feature, interface, without),
		       text_of("sudo ethtool -K %s %s%s on, if the device has it", shell_word(interface),
		               option == UDP_SEGMENT ? "tx on " : "", feature));
}

/* Asks as the port does, since a network namespace may not show net.core.rmem_max. */
static void check_buffer(const struct host_check *host, int fd)
{
	int asked = (int)til_settings_number(host->machine->settings, "socket-buffer"), granted = 0;

	if (setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &asked, sizeof(asked)))
		setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &asked, sizeof(asked));
	getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &granted, &(socklen_t){sizeof(granted)});
	granted /= 2; /* The kernel doubles the size, for its own overhead. */
	if (granted >= asked)
		report(host->findings, "socket buffer", VERDICT_OK, text_of("%d KiB for each lcore", granted >> 10),
		       NULL);
	else
		report(host->findings, "socket buffer", VERDICT_NOTE,
		       text_of("net.core.rmem_max allows %d KiB of the %d that `socket-buffer` asks for, so windows "
		               "are "
		               "smaller, which is slower but still right",
		               granted >> 10, asked >> 10),
		       text_of("sudo sysctl -w net.core.rmem_max=%d", asked));
}

void check_sockets(const struct host_check *host)
{
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	/* Opening the port reports a host that gives no sockets. */
	if (fd < 0)
		return;
	check_offload(host, fd, "segmentation", UDP_SEGMENT, "tx-udp-segmentation", "the kernel cuts up each batch");
	check_offload(host, fd, "merging", UDP_GRO, "rx-gro", "packets from a wire are received one by one");
	check_buffer(host, fd);
	close(fd);
}
