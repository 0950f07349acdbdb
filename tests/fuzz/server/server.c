/*
 * Workers send a shard whatever the input says, as heads, bodies, acknowledgements, deaths and reconnections.
 * Beside them an honest worker uses a table of its own, and must always get the right answer. For half of the
 * inputs the shard has a backup, which may take over, or be sent a damaged log.
 */
#include "copies.h"
#include "protocol/layout.h"
#include "server/call.h"
#include <stdlib.h>
#include <string.h>

enum {
	HOSTILE_WORKERS = 3,
	HONEST = HOSTILE_WORKERS,
	READER,
	HONEST_TABLE = 1000,
	PIECE_MAX = 4096,
	MOST_PASSES = 64
};

struct peer {
	struct ps_channel channel;
	struct ps_accepted accepted;
	bool open;
	void *cookie;
	uint64_t body_at;
	uint8_t last_reply[PS_INLINE_MAX];
};

struct input {
	const uint8_t *data;
	size_t left;
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static uint64_t draw(struct input *input, size_t bytes)
{
	uint64_t value = 0;

	bytes = til_min(bytes, input->left);
	memcpy(&value, input->data, bytes);
	input->data += bytes;
	input->left -= bytes;
	return value;
}

/* Reading what is sent lets the sanitizer check that it exists. */
static int peer_write(struct ps_channel *channel, const void *data, uint32_t bytes, uint64_t address, uint32_t rkey,
                      void *cookie)
{
	static volatile uint8_t ends;
	struct peer *peer = (struct peer *)channel;

	(void)address;
	(void)rkey;
	if (!peer->open || bytes > PS_WRITE_MAX)
		abort();
	if (bytes)
		ends = (uint8_t)(ends ^ ((const uint8_t *)data)[0] ^ ((const uint8_t *)data)[bytes - 1]);
	if (cookie)
		peer->cookie = cookie;
	return 0;
}

static int peer_send(struct ps_channel *channel, const void *header, uint32_t header_bytes, const void *body,
                     uint32_t body_bytes, void *cookie)
{
	struct peer *peer = (struct peer *)channel;

	if (header_bytes + body_bytes > PS_SEND_MAX)
		abort();
	memcpy(peer->last_reply, header, header_bytes);
	if (body_bytes)
		memcpy(peer->last_reply + header_bytes, body, til_min(body_bytes, PS_INLINE_MAX - header_bytes));
	return peer_write(channel, body, body_bytes, 0, 0, cookie);
}

static void peer_stop(struct ps_channel *channel)
{
	((struct peer *)channel)->open = false;
}

static void connect_peer(struct copies *copies, struct peer *peer, uint32_t rank)
{
	struct ps_shard *shard = copies->primary;
	static const struct ps_channel_ops ops = {peer_send, peer_write, .stop = peer_stop, .destroy = peer_stop};
	struct ps_acceptor acceptor = ps_shard_acceptor(shard);
	struct ps_hello hello = {PS_MAGIC, PS_PROTOCOL_VERSION, .rank = rank, .epoch = copies->partition.primary_epoch};

	if (peer->open)
		peer->accepted.events->closed(peer->accepted.context, "it was replaced");
	copies_work(copies);
	ps_shard_worker_joined(shard, rank, 0);
	if (copies->backup)
		ps_shard_worker_joined(copies->backup, rank, 0);
	*peer = (struct peer){.channel = {&ops, PS_INLINE_MAX}, .open = true};
	if (acceptor.validate(shard, &hello, sizeof(hello)) < 0 ||
	    acceptor.accept(shard, &hello, &peer->channel, 0, &peer->accepted))
		abort();
}

static void acknowledge(struct peer *peer)
{
	void *cookie = peer->cookie;

	peer->cookie = NULL;
	if (cookie)
		peer->accepted.events->sent(peer->accepted.context, cookie);
}

static void answer_call(void *context, struct ps_call *call)
{
	(void)context;
	if (call->service % 2)
		ps_call_answer(call, &call->incoming.message, NULL, NULL);
	else
		ps_call_refuse(call, "even");
}

/* Each is made when the input first names it, as making them all would take most of the time. */
static void ensure_table(struct copies *copies, uint32_t id)
{
	struct til_ps_table_options options = {
	        .size = sizeof(options),
	        .name = "table",
	        .length = id % 2 ? 0 : 12,
	        .row_length = 3,
	        .type = id & 2 ? TIL_PS_FLOAT16 : TIL_PS_FLOAT32,
	        .consistency = id == HONEST_TABLE ? TIL_PS_ASYNC : (enum til_ps_consistency)(id / 4 % 3),
	        .flags = id / 4 % 3 || id < 12 ? 0 : TIL_PS_DETERMINISTIC | TIL_PS_CONTINUE_WITHOUT_LEAVERS,
	        .optimizer =
	                til_ps_optimizer_defaults(id / 24 == 1 ? TIL_PS_ROWWISE_ADAGRAD : TIL_PS_SUM, id / 24 == 1),
	};
	struct ps_table_spec spec;

	if (ps_shard_table(copies->primary, id) || (id >= 48 && id != HONEST_TABLE))
		return;
	if (id == HONEST_TABLE)
		options.flags = 0;
	if (ps_spec_from_options(&options, &spec))
		abort();
	copies_add_table(copies, id, &spec);
}

/* An exact allocation, so that reading past a payload's end is caught. */
static void deliver(til_sink_fn *sink, struct peer *peer, const void *header, size_t header_bytes, struct input *input,
                    struct til_payload payload)
{
	size_t given = til_min(payload.length, input->left);
	uint8_t *bytes = calloc(1, header_bytes + payload.length + !(header_bytes + payload.length));

	if (header_bytes)
		memcpy(bytes, header, header_bytes);
	memcpy(bytes + header_bytes, input->data, given);
	input->data += given;
	input->left -= given;
	payload.data = bytes;
	payload.length += (uint32_t)header_bytes;
	sink(peer->accepted.context, &payload);
	free(bytes);
}

/* Fields are drawn narrow, so that well-formed requests are likely; a raw SEND reaches the other values. */
static void send_request(struct copies *copies, struct peer *peer, struct input *input)
{
	struct {
		struct ps_header header;
		uint8_t extensions[sizeof(struct ps_window_extension) + sizeof(struct ps_collective_extension) +
		                   sizeof(uint64_t)];
	} message = {.header.magic = PS_MAGIC};
	struct ps_collective_extension collective = {0};
	struct ps_parts_extension parts = {0};
	uint8_t *end = message.extensions;
	uint32_t body;

	message.header.op = (uint8_t)draw(input, 1) % 13;
	if (message.header.op >= 8)
		message.header.op += PS_OP_READ - 8;
	message.header.flags = (uint8_t)draw(input, 1) & ~PS_FLAG_PARTS;
	message.header.wait_log2_ns = (uint8_t)draw(input, 1);
	message.header.target = (uint32_t)draw(input, 1);
	message.header.round = (uint32_t)draw(input, 1);
	message.header.count = draw(input, 1);
	message.header.bytes = draw(input, 2);
	end += message.header.flags & PS_FLAG_WINDOW ? sizeof(struct ps_window_extension) : 0;
	if (message.header.op == PS_OP_COLLECTIVE) {
		collective.call.kind = (uint8_t)draw(input, 1);
		collective.call.type = (uint8_t)draw(input, 1);
		collective.call.reduction = (uint8_t)draw(input, 1);
		collective.share_bytes = message.header.bytes + draw(input, 1);
		collective.body_at = draw(input, 1);
		collective.reply_at = draw(input, 1);
		collective.reply_bytes = draw(input, 2);
		collective.divisor = (uint32_t)draw(input, 1) % 4;
		collective.parties = (uint16_t)draw(input, 1) % 4;
		collective.party = (uint16_t)draw(input, 1) % 4;
		collective.cancels = draw(input, 1) == UINT8_MAX;
		end = mempcpy(end, &collective, sizeof(collective));
	} else if (message.header.op >= PS_OP_CALL && message.header.op <= PS_OP_TAKE) {
		parts.bytes[0] = draw(input, 1);
		parts.bytes[1] = message.header.bytes - parts.bytes[0];
		message.header.flags |= PS_FLAG_PARTS;
		if (message.header.target >= (uint8_t)PS_FROM_NOBODY)
			message.header.target |= PS_FROM_NOBODY;
		end = mempcpy(end, &parts, sizeof(parts));
	} else {
		ensure_table(copies, message.header.target);
	}
	/* Few subrequests and serial numbers, so that many requests seem to be repeated. */
	if (copies->backup) {
		uint64_t number = draw(input, 1), serial = number / 4;

		message.header.request = number % 4;
		end = mempcpy(end, &serial, sizeof(serial));
	}
	body = message.header.flags & PS_FLAG_STREAMED ? 0 : (uint32_t)til_min(message.header.bytes, PIECE_MAX);
	peer->body_at = body;
	deliver(peer->accepted.events->received, peer, &message, (size_t)(end - (uint8_t *)&message), input,
	        (struct til_payload){.length = body, .flags = TIL_PAYLOAD_FIRST | TIL_PAYLOAD_LAST});
}

static void send_forget(struct peer *peer, struct input *input)
{
	uint64_t number = draw(input, 1);
	struct ps_forget_message message = {{PS_MAGIC, PS_OP_FORGET, .request = number % 4}, number / 4};

	deliver(peer->accepted.events->received, peer, &message, sizeof(message), input,
	        (struct til_payload){.flags = TIL_PAYLOAD_FIRST | TIL_PAYLOAD_LAST});
}

static void send_raw(struct peer *peer, struct input *input)
{
	struct til_payload payload = {.flags = (uint32_t)draw(input, 1) & 3};
	struct ps_header header = {0};

	payload.length = (uint32_t)draw(input, 1);
	memcpy(&header, input->data, til_min(input->left, sizeof(header)));
	if (header.target != HONEST_TABLE && input->left >= payload.length)
		deliver(peer->accepted.events->received, peer, NULL, 0, input, payload);
}

static void act(struct copies *copies, struct peer *peer, uint32_t rank, unsigned action, struct input *input)
{
	struct til_payload write = {.address = peer->body_at};

	if (!peer->open) {
		connect_peer(copies, peer, rank);
	} else if (action == 7 && copies->backup) {
		send_forget(peer, input);
	} else if (action < 8) {
		send_request(copies, peer, input);
	} else if (action < 11) {
		write.length = (uint32_t)(draw(input, 2) % (PIECE_MAX + 1));
		peer->body_at += write.length;
		deliver(peer->accepted.written, peer, NULL, 0, input, write);
	} else if (action == 11) {
		send_raw(peer, input);
	} else if (action == 12) {
		bool died = draw(input, 1) & 1;

		ps_shard_worker_gone(copies->primary, rank, died);
		if (copies->backup)
			ps_shard_worker_gone(copies->backup, rank, died);
	} else if (action == 13) {
		connect_peer(copies, peer, rank);
	} else if (action == 14 && copies->backup && rank == READER) {
		copies->damage = (uint8_t)draw(input, 1);
		copies->damage_at = draw(input, 2);
	} else if (action == 14 && copies->backup) {
		copies_fail_over(copies);
	} else {
		acknowledge(peer);
	}
}

struct honest_message {
	struct ps_header header;
	float values[12];
};

static void push_pull(struct copies *copies, struct peer *honest, uint64_t serial)
{
	struct honest_message request = {{PS_MAGIC, PS_OP_DENSE, TIL_PS_PUSH_PULL, .target = HONEST_TABLE, .bytes = 48},
	                                 {1}};
	uint8_t bytes[sizeof(request) + sizeof(serial)], *end = mempcpy(bytes, &request.header, sizeof(request.header));

	end = mempcpy(end, &serial, copies->backup ? sizeof(serial) : 0);
	end = mempcpy(end, request.values, sizeof(request.values));
	memset(honest->last_reply, 0, sizeof(honest->last_reply));
	honest->accepted.events->received(
	        honest->accepted.context,
	        &(struct til_payload){bytes, (uint32_t)(end - bytes), TIL_PAYLOAD_FIRST | TIL_PAYLOAD_LAST});
	for (int pass = 0; copies->backup && !honest->last_reply[0] && pass < MOST_PASSES; pass++)
		copies_work(copies);
	acknowledge(honest);
}

/* After a failover it first repeats its last push, as if the answer had been lost. That must change nothing. */
static void check_honest_worker(struct copies *copies, struct peer *honest, uint64_t *pushes)
{
	struct honest_message reply;

	if (!honest->open && !copies->backup)
		abort();
	if (!honest->open) {
		connect_peer(copies, honest, HONEST);
		if (*pushes)
			push_pull(copies, honest, *pushes);
	}
	push_pull(copies, honest, ++*pushes);
	memcpy(&reply, honest->last_reply, sizeof(reply));
	if (reply.header.op != PS_OP_REPLY || reply.header.status || reply.values[0] != (float)*pushes ||
	    reply.values[11] != 0)
		abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct ps_shard_options options = {
	        .count = 1,
	        .worker_count = size % 2 ? HOSTILE_WORKERS : 1,
	        .worker_capacity = HOSTILE_WORKERS + 1,
	        .reader_capacity = 1,
	        .credits = 8,
	        .numa_node = -1,
	        .slow_ns = 16,
	        .message_max = 1 << 20,
	        .called = answer_call,
	};
	struct peer peers[READER + 1] = {0};
	struct input input = {data, size};
	struct copies copies;
	uint64_t pushes = 0;

	til_log_set_level(TIL_LOG_ERROR);
	copies_create(&copies, &options, size % 4 >= 2);
	ensure_table(&copies, HONEST_TABLE);
	for (uint32_t rank = 0; rank <= READER; rank++)
		connect_peer(&copies, &peers[rank], rank);
	while (input.left) {
		unsigned choice = (unsigned)draw(&input, 1),
		         rank = choice / 16 < 14 ? choice / 16 % HOSTILE_WORKERS : READER;

		act(&copies, &peers[rank], rank, choice % 16, &input);
		if (choice < 192)
			copies_work(&copies);
		check_honest_worker(&copies, &peers[HONEST], &pushes);
	}
	copies_destroy(&copies);
	return 0;
}
