/*
 * What a test can read and set while the device runs. Each process maps one file for each device that it opens,
 * in the folder that MLX5_DEVICE_REGISTERS names. An entry holds its own name, so that the reader needs no copy of this
 * list.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define REGISTERS(X)                                                                                                   \
	/* Set by a test. */                                                                                           \
	X(remove)        /* Nonzero removes the device from under this process. */                                     \
	X(fail_sends)    /* This many send descriptors fail, and each stops its queue. */                              \
	X(fail_receives) /* This many received frames complete with a length error. */                                 \
	X(address_error) /* Added to each address in a descriptor, to show that ranges are checked. */                 \
	X(hold_sends)    /* While nonzero, no send descriptor is read. */                                              \
	X(hold_receives) /* While nonzero, frames wait on the wire, to arrive in one burst. */                         \
	X(hold_refills)  /* While nonzero, new receive descriptors go unseen, as if the lcore had stalled. */          \
	/* Counters. */                                                                                                \
	X(passes)     /* Turns of the device's loop. Two more show that it has seen a change. */                       \
	X(violations) /* Things that a card would refuse. Each is also described on standard error. */                 \
	X(regions)    /* Memory regions now registered. */                                                             \
	X(rules)      /* Flow rules now installed. */                                                                  \
	X(interrupts)                                                                                                  \
	X(error_completions)                                                                                           \
	X(tx_frames)                                                                                                   \
	X(tx_inline_frames)   /* Wholly inside their descriptor. */                                                    \
	X(tx_gathered_frames) /* In three parts or more, as a zero-copy send is. */                                    \
	X(tx_lost)            /* The link was down, or the frame's memory had been unmapped. */                        \
	X(tx_port0)                                                                                                    \
	X(tx_port1)                                                                                                    \
	X(rx_frames)                                                                                                   \
	X(rx_tagged)                                                                                                   \
	X(rx_compressed)                                                                                               \
	X(rx_out_of_buffer) /* Dropped because the receive ring was full. */                                           \
	X(rx_oversize)      /* Longer than the MTU, as a batch is that a veth has not cut up. */                       \
	X(rx_unmatched)     /* No rule took the frame. */                                                              \
	X(rx_queue0)        /* By queue, in the order of their creation. */                                            \
	X(rx_queue1)                                                                                                   \
	X(rx_queue2)                                                                                                   \
	X(rx_queue3)                                                                                                   \
	X(rx_queue4)                                                                                                   \
	X(rx_queue5)                                                                                                   \
	X(rx_queue6)                                                                                                   \
	X(rx_queue7)

enum register_index {
#define X(name) REG_##name,
	REGISTERS(X)
#undef X
	REGISTER_COUNT
};

struct device_register {
	char name[24];
	_Atomic uint64_t value;
};

/** @return NULL with errno set on failure. */
struct device_register *registers_map(const char *device_name);
void registers_unmap(struct device_register *registers);
