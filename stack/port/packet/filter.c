#include "port/packet/filter.h"
#include "net/ip.h"

#include <errno.h>
#include <pcap/pcap.h>

enum {
	WHOLE_FRAME = 65535
};

/* The kernel removes any VLAN tag before the filter runs. Echo requests are left to it if it has the address. */
static void describe_traffic(char *text, size_t size, const struct endpoint_config *endpoint, const uint8_t own[6])
{
	char ip[TIL_ADDRESS_TEXT_MAX];
	bool v4 = til_address_is_ipv4(&endpoint->address);
	const char *echo = v4 ? " and icmp[0] != 8" : " and ip6[40] != 128";

	ip_format(endpoint->address.ip, ip);
	snprintf(text, size,
	         "not ether src %02x:%02x:%02x:%02x:%02x:%02x and "
	         "((%s) or (%s dst host %s and (udp dst port %u or (%s%s))))",
	         own[0], own[1], own[2], own[3], own[4], own[5],
	         v4 ? "arp" : "icmp6 and (ip6[40] = 135 or ip6[40] = 136)", v4 ? "ip" : "ip6", ip,
	         endpoint->address.udp_port, v4 ? "icmp" : "icmp6", endpoint->kernel_has_address ? echo : "");
}

static int attach_filter(int fd, const char *expression)
{
	pcap_t *compiler = pcap_open_dead(DLT_EN10MB, WHOLE_FRAME);
	struct bpf_program program;
	int status;

	if (!compiler)
		return til_fail(-ENOMEM, "out of memory for a packet filter");
	if (pcap_compile(compiler, &program, expression, 1, PCAP_NETMASK_UNKNOWN)) {
		status = til_fail(-EINVAL, "cannot compile the packet filter \"%s\": %s", expression,
		                  pcap_geterr(compiler));
	} else {
		/* struct sock_fprog, whose header clashes with libpcap's. */
		struct {
			unsigned short length;
			struct bpf_insn *instructions;
		} filter = {(unsigned short)program.bf_len, program.bf_insns};

		status = setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter));
		if (status)
			status = til_fail(-errno, "cannot attach a packet filter: %s", strerror(errno));
		pcap_freecode(&program);
	}
	pcap_close(compiler);
	return status;
}

int packet_filter_attach(int fd, const struct endpoint_config *endpoint, const uint8_t own_mac[6])
{
	char expression[384];

	describe_traffic(expression, sizeof(expression), endpoint, own_mac);
	return attach_filter(fd, expression);
}
