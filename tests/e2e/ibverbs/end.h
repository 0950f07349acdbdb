/* One end of an RC connection, made with libibverbs alone. */
#ifndef TESTS_IBVERBS_END_H
#define TESTS_IBVERBS_END_H

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MEMORY_SIZE (1 << 20)
#define QUEUE_DEPTH 16
#define ALL_ACCESS                                                                                                     \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)

#define check(condition)                                                                                               \
	do {                                                                                                           \
		if (!(condition)) {                                                                                    \
			fprintf(stderr, "%s:%d: not true: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno);    \
			exit(1);                                                                                       \
		}                                                                                                      \
	} while (0)

/* What the peer must know. */
struct end_address {
	union ibv_gid gid;
	uint32_t qp_num, rkey;
	uint64_t address;
};

struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint64_t *memory;
	struct end_address own, peer;
};

struct end end_open(bool with_srq);
void end_connect(struct end *end, const struct end_address *peer);
/* Between the starts of the two memories. A fetch-and-add adds 1. */
void end_post(struct end *end, enum ibv_wr_opcode opcode, uint32_t length, unsigned flags);
void end_post_receive(struct end *end);
struct ibv_wc end_await(struct end *end, enum ibv_wc_status status);

/* two_processes.c */
void serve_busy_targets(void);
void outlive_peer(void);
void trade_writes(void);

#endif
