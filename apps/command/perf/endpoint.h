/* An engine with one connection at a time, driven by blocking calls. They return 0 or a til_fail() code. */
#ifndef TILLITE_PERF_ENDPOINT_H
#define TILLITE_PERF_ENDPOINT_H

#include <tillite/cm.h>
#include <tillite/engine.h>

struct connection {
	struct til_cm_id *id;
	struct til_cq *cq;
	struct til_qp *qp;
	struct til_address peer;
	uint8_t private_data[TIL_CM_ACCEPT_DATA_MAX];
	bool established;
	bool ended;
	bool orderly;
	char diagnosis[TIL_ERROR_MAX];

	/* Two buffers, one after the other in one region. */
	uint8_t *in;
	uint8_t *out;
	size_t size;
	struct til_mr *mr;

	/* Successful completions so far. */
	uint64_t sends_done;
	uint64_t receives_done;
	uint32_t received_length;
};

struct endpoint {
	struct til_engine *engine;
	struct til_lcore *lcore;
	struct til_pd *pd;
	struct til_cm_id *listener;
	struct til_idle idle;
	uint64_t timeout_ns;
	uint64_t last_received_ns;
	struct connection connection;
	struct connection next; /* A connection request that has not been accepted yet. */
};

int endpoint_open(struct endpoint *endpoint, const struct til_settings *settings);
/* After a @failure, til_last_error() is passed on to the peer. */
void endpoint_close(struct endpoint *endpoint, bool failure);
int endpoint_listen(struct endpoint *endpoint, uint16_t service);
/* Wait, without a deadline, for a request, which becomes the connection. */
int endpoint_await_request(struct endpoint *endpoint);

/* Give the connection its queue pair and zeroed buffers. */
int endpoint_prepare(struct endpoint *endpoint, size_t size, uint32_t depth);
int endpoint_connect(struct endpoint *endpoint, const char *peer, uint16_t service,
                     const struct til_cm_options *options);
/* Disconnect if need be, and free what the connection has. */
void endpoint_disconnect(struct endpoint *endpoint);

/* One pass of the loop. Fails once the connection has ended, the peer has been silent too long, or on a signal. */
int endpoint_poll(struct endpoint *endpoint);
int endpoint_await(struct endpoint *endpoint, uint64_t sends_done, uint64_t receives_done);
/* Post @wr with the one buffer given, first waiting for room in the send queue. */
int endpoint_post_send(struct endpoint *endpoint, struct til_send_wr wr, void *buffer, uint32_t length);
int endpoint_post_recv(struct endpoint *endpoint, void *buffer, uint32_t length);

#endif
