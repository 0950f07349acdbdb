/* Two simulated nodes with a queue pair between them, connected by hand so that a test sees nothing but RC. */
#ifndef TESTS_PAIR_H
#define TESTS_PAIR_H

#include "sim.h"
#include "wire/headers.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <tillite/counters.h>

#define ALL_ACCESS                                                                                                     \
	(TIL_ACCESS_LOCAL_WRITE | TIL_ACCESS_REMOTE_WRITE | TIL_ACCESS_REMOTE_READ | TIL_ACCESS_REMOTE_ATOMIC)
#define LONG_ENOUGH (60 * SIM_S)

/* Runs the statement that follows with go-back-N, then with selective repeat. */
#define FOR_EACH_MODE(selective) for (int selective = 0; (selective) < 2; (selective)++)

/* Criterion reports every assertion to its runner, which is too slow for millions that pass. */
#define require(condition, ...)                                                                                        \
	do {                                                                                                           \
		if (!(condition))                                                                                      \
			cr_assert_fail(__VA_ARGS__);                                                                   \
	} while (0)
#define require_success(call) require((call) >= 0, "%s", til_last_error())

#define expect_text(text, part)                                                                                        \
	cr_expect(strstr(text, part), "\"%s\" should say \"%s\"", (const char *)(text), (const char *)(part))

struct end {
	struct sim *sim;
	struct sim_node *node;
	struct til_pd *pd;
	struct til_cq *send_cq, *recv_cq;
	struct til_qp *qp;
	uint8_t *memory; /* Random at first. */
	struct til_mr *mr;
	struct til_qp_attributes attributes; /* What pair_connect() gives, but for the peer. */
	unsigned events[TIL_EVENT_SRQ_LIMIT_REACHED + 1];
};

/* Zero means the default for every member. */
struct pair_options {
	struct sim_options sim;
	struct sim_node_options node;
	struct til_qp_options qp; /* Its context is the end, unless set. */
	bool selective;
	bool direct;      /* On a point-to-point link. */
	bool unconnected; /* The test changes the attributes, then calls pair_connect(). */
	uint32_t path_mtu;
	uint32_t first_psn;
	size_t memory_size;
};

struct pair {
	struct sim *sim;
	struct end a, b;
};

struct pair *pair_create(const struct pair_options *options);
void pair_connect(struct pair *pair);
void pair_destroy(struct pair *pair);
/* One more queue pair on the same nodes, queues and memory. Free it with free(). */
struct pair *pair_add(const struct pair *pair, const struct til_qp_options *options);

struct pair *pair_add_with(const struct pair *pair, const struct til_qp_options *at_a,
                           const struct til_qp_options *at_b);

void fill_randomly(struct sim *sim, void *memory, size_t size);

/* A signalled request between the same offsets of the two ends' memories. Its id is @offset. */
struct til_send_wr request_for(const struct end *from, const struct end *to, enum til_wr_opcode opcode, size_t offset,
                               uint32_t length, struct til_sge *sge);
void post_request(struct end *end, const struct til_send_wr *wr);
void post(struct end *from, const struct end *to, enum til_wr_opcode opcode, size_t offset, uint32_t length);
void post_receive(struct end *end, size_t offset, uint32_t length);
/* Run until the next completion, which must have @status. */
struct til_wc await_send(struct end *end, enum til_wc_status status);
struct til_wc await_receive(struct end *end, enum til_wc_status status);

/* The total of the end's stack. */
uint64_t counter(const struct end *end, const char *name);
/* Make the ICRC right again after a filter has changed a frame. */
void reseal(struct sim_frame *frame);

#endif
