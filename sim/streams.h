/** @file Saturating streams of 64 KiB messages from several nodes into one, for tests and benchmarks of congestion. */
#ifndef SIM_STREAMS_H
#define SIM_STREAMS_H

#include "sim.h"

/** The network is the simulator's default: 100 Gbit/s, with a round trip of 10 us. */
struct streams_options {
	uint64_t seed;
	bool selective;
	bool reads; /**< The receiver READs, in place of the senders' WRITEs. */
	bool ecn;   /**< The switch marks from 100 to 400 KiB of queue. */
	unsigned senders;
	uint32_t path_mtu;     /**< Default 4096. */
	uint32_t buffer_bytes; /**< Default unlimited. */
	double loss;           /**< Of frames in both directions. */
	uint64_t delay_ns;     /**< Of each cable. */
	uint64_t stagger_ns;   /**< Between one sender's start and the next's. */
	uint64_t duration_ns;  /**< Measured from the last sender's start. */
};

struct streams_result {
	double gigabits;    /**< Of payload delivered in order, each second. */
	double utilisation; /**< The share of the receiver's link that those packets took, headers and gaps included. */
	double fairness;    /**< Jain's index of the senders' goodputs. */
	double drop_rate;   /**< The share of frames for the receiver that found its port's buffer full. */
	uint64_t longest_queue_bytes;
	unsigned failed; /**< Connections. */
	uint64_t wrong;  /**< Payloads that were not the next bytes of their stream. */
};

/** @return 0, or a til_fail() code. */
int streams_run(const struct streams_options *options, struct streams_result *result);

#endif
