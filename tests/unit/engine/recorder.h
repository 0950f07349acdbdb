/*
 * A port with the documented capabilities and rules of DPDK's mlx5 driver, which writes down what is asked of it.
 *
 * It serves what the software device (tests/mlx5_device) cannot: calls that fail, hosts that lack something, and any
 * release of DPDK. It receives nothing.
 *
 * The linker sends the engine's DPDK calls here. Probing a PCI address makes a null port to stand for the NIC; calls
 * about any other port go on to DPDK.
 */
#ifndef TILLITE_TESTS_ENGINE_RECORDER_H
#define TILLITE_TESTS_ENGINE_RECORDER_H

#include <rte_ethdev.h>
#include <tillite/stack.h>

enum {
	RECORDER_KERNEL_MTU = 9000,
	RECORDER_FRAMES = 256
};

struct recorded_frame {
	uint8_t data[TIL_MAX_FRAME];
	unsigned length;
	unsigned segments;
};

extern struct recorder {
	char eal_arguments[512];
	char calls[16384];   /* A line for each. */
	const char *failing; /* Calls whose line starts so fail. */
	bool lacks_net_raw;
	bool lacks_interrupts; /* Starting fails if they were asked for. */
	uint64_t lock_limit;   /* Unless 0, the process lacks CAP_IPC_LOCK and may lock this many bytes. */
	bool stalled;          /* Transmit queues take nothing. */
	bool keeps_sent;       /* As the driver does until it asks for a completion. */
	unsigned kernel_mtu;
	unsigned sent_count;
	struct recorded_frame sent[RECORDER_FRAMES];
} recorder;

void recorder_free_sent(void);

#endif
