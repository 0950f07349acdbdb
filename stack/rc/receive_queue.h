/* Posted receives, of one queue pair or shared. */
#ifndef TIL_RC_RECEIVE_QUEUE_H
#define TIL_RC_RECEIVE_QUEUE_H

#include "rc/memory.h"

/* For sends and receives alike. */
#define TIL_DEFAULT_MAX_SGE 4

/* A posted receive. Inside a til_receive_queue it is cut short after max_sge entries of @sges. */
struct til_receive {
	uint64_t wr_id;
	uint32_t length;
	uint32_t sge_count;
	struct til_sge sges[TIL_MAX_SGE];
};

struct til_receive_queue {
	uint8_t *entries;
	uint32_t head, count, depth, max_sge;
};

struct til_srq {
	struct til_receive_queue queue;
	struct til_pd *pd;
	uint32_t limit;
	size_t users;
	struct til_timer event_timer;
	til_event_fn *event_handler;
	void *context;
	LIST_ENTRY(til_srq) sibling;
};

/* Zero means the default. Returns 0 or a til_fail() code. */
int til_receive_queue_init(struct til_receive_queue *queue, uint32_t depth, uint32_t max_sge);
/* Returns as til_qp_post_recv() does. */
int til_receive_queue_post(struct til_receive_queue *queue, const struct til_recv_wr *wrs, uint16_t n);
/* Move the oldest receive to @receive, if there is one. */
bool til_receive_queue_take(struct til_receive_queue *queue, struct til_receive *receive);
bool til_srq_take(struct til_srq *srq, struct til_receive *receive);

#endif
