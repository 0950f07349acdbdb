#include "streams.h"

#include "model.h"
#include <stdlib.h>
#include <string.h>

enum {
	MESSAGE = 64 << 10,
	DEPTH = 64,
	READ_DEPTH = 16,
	/* Ethernet with its preamble, FCS and gap, IPv4, UDP, BTH and ICRC. */
	WIRE_OVERHEAD = 38 + 20 + 8 + 12 + 4,
	/* The shortest timeouts, 66 us and 524 us, that the path's queue does not set off by itself. */
	TIMEOUT_ALONE = 4,
	TIMEOUT_IN_INCAST = 7,
};

struct stream {
	struct run *run;
	struct til_qp *qp; /* The one that posts. */
	struct til_mr *remote;
	uint64_t posted, completed, delivered, delivered_before;
};

struct run {
	struct streams_options options;
	struct sim *sim;
	struct stream *streams;
	uint64_t wrong;
	uint8_t data[MESSAGE];
	uint8_t landings[][READ_DEPTH][MESSAGE]; /* For READs, of each stream. */
};

static void on_payload(void *context, const struct til_payload *payload)
{
	struct stream *stream = context;

	stream->run->wrong +=
	        payload->address != stream->delivered ||
	        memcmp(payload->data, stream->run->data + payload->address % MESSAGE, payload->length) != 0;
	stream->delivered += payload->length;
}

static uint8_t *landing(const struct stream *stream, uint64_t message)
{
	return stream->run->landings[stream - stream->run->streams][message % READ_DEPTH];
}

static void top_up(struct stream *stream)
{
	bool reads = stream->run->options.reads;

	while (stream->posted - stream->completed < (reads ? READ_DEPTH : DEPTH) &&
	       til_qp_state(stream->qp) == TIL_QP_RTS) {
		struct til_sge sge = {reads ? landing(stream, stream->posted) : stream->run->data, MESSAGE,
		                      TIL_LKEY_ANY};
		struct til_send_wr wr = {
		        .sges = &sge,
		        .sge_count = 1,
		        .opcode = reads ? TIL_WR_RDMA_READ : TIL_WR_RDMA_WRITE,
		        .flags = TIL_SEND_SIGNALED,
		        .remote_address = reads ? (uintptr_t)stream->run->data : stream->posted * MESSAGE,
		        .rkey = stream->remote->rkey,
		};

		if (til_qp_post_send(stream->qp, &wr, 1) != 1)
			sim_die("%s", til_last_error());
		stream->posted++;
	}
}

static void reap(struct til_cq *cq)
{
	struct til_wc wc;

	while (til_cq_poll(cq, &wc, 1) == 1) {
		struct stream *stream = wc.qp_context;

		if (wc.status == TIL_WC_SUCCESS && wc.opcode == TIL_WC_RDMA_READ) {
			stream->run->wrong +=
			        memcmp(landing(stream, stream->completed), stream->run->data, MESSAGE) != 0;
			memset(landing(stream, stream->completed), 0, MESSAGE);
			stream->delivered += MESSAGE;
		}
		stream->completed++;
		top_up(stream);
	}
}

static uint64_t drive(void *cq, uint64_t now_ns)
{
	(void)now_ns;
	reap(cq);
	return TIL_NEVER;
}

struct side {
	struct sim_node *node;
	struct til_pd *pd;
	struct til_cq *cq;
	struct til_qp *qp;
};

static int add_side(struct run *run, uint32_t cq_depth, struct side *side)
{
	side->node = sim_add_node(run->sim, NULL);

	int error = til_pd_create(sim_stack(side->node), &side->pd);

	error = error ? error : til_cq_create(sim_stack(side->node), cq_depth, &side->cq);
	if (!error)
		sim_set_app(side->node, drive, side->cq);
	return error;
}

static int add_qp(struct side *side, struct stream *stream)
{
	struct til_qp_options options = {sizeof(options), .send_cq = side->cq, .recv_cq = side->cq, .context = stream};

	return til_qp_create(side->pd, &options, &side->qp);
}

static int aim(const struct streams_options *options, const struct side *side, const struct side *peer)
{
	struct til_qp_attributes attributes = {
	        .size = sizeof(attributes),
	        .peer = *sim_address(peer->node),
	        .dest_qp_num = til_qp_num(peer->qp),
	        .path_mtu = options->path_mtu,
	        .extensions = options->selective ? TIL_EXTENSION_SELECTIVE_REPEAT : 0,
	        .access = TIL_ACCESS_REMOTE_WRITE | TIL_ACCESS_REMOTE_READ,
	        .max_dest_rd_atomic = READ_DEPTH,
	        .max_rd_atomic = READ_DEPTH,
	        .timeout = options->senders > 1 ? TIMEOUT_IN_INCAST : TIMEOUT_ALONE,
	        .retry_cnt = 7,
	};

	return til_qp_modify(side->qp, TIL_QP_RTS, &attributes);
}

static int add_stream(struct run *run, struct side *receiver, struct stream *stream)
{
	struct side sender;
	int error = add_side(run, DEPTH, &sender);

	stream->run = run;
	error = error ? error : add_qp(&sender, stream);
	error = error ? error : add_qp(receiver, stream);
	error = error ? error : aim(&run->options, &sender, receiver);
	error = error ? error : aim(&run->options, receiver, &sender);
	if (error)
		return error;
	stream->qp = run->options.reads ? receiver->qp : sender.qp;
	if (run->options.reads)
		return til_mr_register(sender.pd, run->data, MESSAGE, TIL_ACCESS_REMOTE_READ, &stream->remote);
	return til_mr_register_sink(receiver->pd, UINT64_MAX, on_payload, stream, &stream->remote);
}

static void measure(struct run *run, const struct sim_node *receiver, struct streams_result *result)
{
	const struct streams_options *options = &run->options;
	const struct sim_port_stats *port = sim_port_stats(receiver, 0);
	double sum = 0, sum_of_squares = 0;

	sim_run_for(run->sim, SIM_MS); /* For the neighbours to be found. */
	sim_set_faults(run->sim, &(struct sim_faults){.loss = options->loss});
	for (unsigned i = 0; i < options->senders; i++) {
		if (i && options->stagger_ns)
			sim_run_for(run->sim, options->stagger_ns);
		top_up(&run->streams[i]);
	}
	for (unsigned i = 0; i < options->senders; i++)
		run->streams[i].delivered_before = run->streams[i].delivered;
	sim_run_for(run->sim, options->duration_ns);
	*result = (struct streams_result){.wrong = run->wrong, .longest_queue_bytes = port->longest_queue_bytes};
	for (const struct stream *stream = run->streams; stream < run->streams + options->senders; stream++) {
		double bytes = (double)(stream->delivered - stream->delivered_before);

		sum += bytes;
		sum_of_squares += bytes * bytes;
		result->failed += til_qp_state(stream->qp) != TIL_QP_RTS;
	}
	result->gigabits = 8 * sum / (double)options->duration_ns;
	result->utilisation = result->gigabits / 100 * (options->path_mtu + WIRE_OVERHEAD) / options->path_mtu;
	result->fairness = sum > 0 ? sum * sum / (options->senders * sum_of_squares) : 0;
	result->drop_rate = (double)port->tail_drops / (double)(port->tail_drops + port->rx_frames);
}

int streams_run(const struct streams_options *options, struct streams_result *result)
{
	size_t landings_size = options->reads ? (size_t)options->senders * READ_DEPTH * MESSAGE : 0;
	struct run *run = sim_reallocate(NULL, sizeof(*run) + landings_size);
	struct sim_options network = {.seed = options->seed,
	                              .port = {.delay_ns = options->delay_ns, .buffer_bytes = options->buffer_bytes}};
	struct side receiver;

	if (options->ecn) {
		network.port.ecn_min_bytes = 100 << 10;
		network.port.ecn_max_bytes = 400 << 10;
	}
	memset(run, 0, sizeof(*run) + landings_size);
	run->options = *options;
	run->options.path_mtu = options->path_mtu ? options->path_mtu : 4096;
	run->sim = sim_create(&network);
	run->streams = sim_reallocate(NULL, options->senders * sizeof(struct stream));
	memset(run->streams, 0, options->senders * sizeof(struct stream));
	for (size_t i = 0; i < MESSAGE; i++)
		run->data[i] = (uint8_t)sim_random(run->sim);

	int error = add_side(run, options->senders * DEPTH, &receiver);

	for (unsigned i = 0; !error && i < options->senders; i++)
		error = add_stream(run, &receiver, &run->streams[i]);
	if (!error)
		measure(run, receiver.node, result);
	sim_destroy(run->sim);
	free(run->streams);
	free(run);
	return error;
}
