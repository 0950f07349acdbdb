/*
 * Stands in for libibverbs and librdmacm, to show what Soft-RoCE cannot. As mlx5's provider does, it discards a queue
 * pair's unpolled completions when that is destroyed. Every connection is accepted.
 */
#ifndef FAKE_NIC_H
#define FAKE_NIC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

extern struct fake_nic {
	/* Set by a test. */
	int max_srq_wr;
	size_t pinnable_bytes;
	const void *read_only; /* Registering this address for writing fails. */

	unsigned receives;        /* Buffers in the shared receive queue. */
	unsigned queue_pairs;     /* That exist. They are numbered from 1, in the order of their making. */
	unsigned regions;         /* That exist. */
	unsigned ordered_regions; /* Ever registered without relaxed ordering. */
	size_t pinned_bytes;
} nic;

/* A SEND of @p value arrives. @return false if there was no buffer, which a NIC answers with an RNR NAK. */
bool fake_nic_receive(uint32_t queue_pair, uint32_t value);

#endif
