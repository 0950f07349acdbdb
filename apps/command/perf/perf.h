/* `tillite perf`. Functions that return int give 0 or a til_fail() code. */
#ifndef TILLITE_PERF_H
#define TILLITE_PERF_H

#include "endpoint.h"

#define PERF_MAGIC 0x70726631u /* "prf1" */

enum {
	PERF_MAX_DEPTH = 4096,
	RPING_MIN_SIZE = 26,
	RPING_MAX_SIZE = 65535
};

enum perf_operation {
	PERF_SEND,
	PERF_WRITE,
	PERF_READ,
	PERF_ATOMIC,
	PERF_OPERATIONS
};

struct perf_test {
	enum perf_operation operation;
	bool latency;
	uint32_t size;
	uint32_t count;
	uint32_t depth;
};

struct perf_arguments {
	const char *name; /* Of the test; NULL for a listener that was given none. */
	const char *peer;
	bool listen;
	bool rping;
	struct perf_test test;
	bool all_sizes;
	bool verbose;
	uint32_t service;
	uint32_t path_mtu;
};

/* Private data, big-endian. A test at one size has a connection to itself. */
struct perf_region {
	uint64_t address;
	uint32_t rkey;
} __attribute__((packed));

struct perf_request {
	uint32_t magic;
	uint8_t operation;
	uint8_t latency;
	uint8_t last;
	uint32_t size;
	uint32_t depth;
	struct perf_region region;
} __attribute__((packed));

int perf_run_client(struct endpoint *endpoint, const struct perf_arguments *arguments);
int perf_run_server(struct endpoint *endpoint, const struct perf_arguments *arguments);
int rping_run_client(struct endpoint *endpoint, const struct perf_arguments *arguments);
int rping_run_server(struct endpoint *endpoint, const struct perf_arguments *arguments);

/* What the server's memory holds before a READ test, and the client's outgoing memory always. */
static inline uint8_t perf_pattern(size_t offset)
{
	return (uint8_t)(offset % 251 + 1);
}

void report_heading(const struct perf_arguments *arguments, const struct endpoint *endpoint);
/* @times_ns has the start, and then the end of each of the test's operations. It is overwritten. */
void report_row(const struct perf_test *test, uint64_t *times_ns);

#endif
