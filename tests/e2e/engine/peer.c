/*
 * The two ends of a checked stream over RC, for the engine's end-to-end tests. Each runs until its input closes.
 *
 *     engine-peer serve                     prints its card, and at the end what it saw
 *     engine-peer stream CARD LCORE WORDS   prints "flowing" whenever its input has a line and more has been confirmed
 *
 * A stream is the numbers 0, 1, 2... in messages of WORDS numbers. The server confirms each message with its count.
 */
#include "../../support/must.h"

#include "engine/engine.h"

#include <inttypes.h>
#include <stdlib.h>
#include <tillite/cm.h>
#include <unistd.h>

enum {
	WINDOW = 8,
	/* A multiple of every lcore count up to 8, so that the service after it by k is lcore k's. */
	FIRST_SERVICE = 8400
};

#define TIMEOUT_NS UINT64_C(20000000000)

struct loop {
	struct til_lcore *lcore;
	struct til_pd *pd;
	struct til_cq *cq;
	pthread_t thread;
	uint64_t words;
};

struct connection {
	struct loop *loop;
	struct til_qp *qp;
	uint32_t next;
	bool established;
};

static struct loop loops[TIL_MAX_LCORES];
static atomic_bool input_closed;
static atomic_uint lines, wrong_words, connections;

static void send_message(struct til_qp *qp, uint32_t *words, uint32_t count, uint32_t flags)
{
	struct til_sge sge = {words, count * (uint32_t)sizeof(*words), TIL_LKEY_ANY};

	til_qp_post_send(qp, &(struct til_send_wr){.sges = &sge, .sge_count = 1, .opcode = TIL_WR_SEND, .flags = flags},
	                 1);
}

static void create_qp(struct connection *connection, til_sink_fn *sink)
{
	struct til_qp_options options = {
	        .size = sizeof(options),
	        .send_cq = connection->loop->cq,
	        .recv_sink = sink,
	        .context = connection,
	        .send_depth = 1024,
	        .max_inline = 16,
	};

	must(til_qp_create(connection->loop->pd, &options, &connection->qp));
}

static void pass(struct loop *loop, struct til_idle *idle)
{
	struct til_wc completions[16];
	unsigned work = til_lcore_receive(loop->lcore) + til_lcore_transmit(loop->lcore);

	til_cq_poll(loop->cq, completions, 16);
	til_lcore_idle(loop->lcore, idle, work, TIL_NEVER);
}

static void check_payload(void *context, const struct til_payload *payload)
{
	struct connection *connection = context;
	uint32_t word;

	for (uint32_t at = 0; at < payload->length; at += sizeof(word), connection->loop->words++) {
		memcpy(&word, (const char *)payload->data + at, sizeof(word));
		if (word != connection->next++)
			wrong_words++;
	}
	if (payload->flags & TIL_PAYLOAD_LAST)
		send_message(connection->qp, &connection->next, 1, TIL_SEND_INLINE);
}

static void on_client_event(void *context, const struct til_cm_event *event)
{
	struct connection *connection = context;

	if (event->type == TIL_CM_ESTABLISHED)
		return;
	til_cm_destroy(event->id);
	til_qp_destroy(connection->qp);
}

static void on_request(void *loop, const struct til_cm_event *event)
{
	static struct connection recent[1024];
	struct connection *connection = &recent[connections++ % (sizeof(recent) / sizeof(*recent))];

	*connection = (struct connection){.loop = loop};
	create_qp(connection, check_payload);
	til_cm_set_handler(event->id, on_client_event, connection);
	must(til_cm_accept(event->id, connection->qp, NULL));
}

static void *serve_lcore(void *context)
{
	struct til_idle idle = {0};

	while (!input_closed)
		pass(context, &idle);
	return NULL;
}

static void *read_input(void *unused)
{
	/* Not stdio: with a recent glibc, exit() would wait for the lock that a blocked getchar() holds. */
	for (char byte; read(STDIN_FILENO, &byte, 1) == 1;)
		lines += byte == '\n';
	input_closed = true;
	for (struct loop *loop = loops; loop < loops + TIL_MAX_LCORES && loop->lcore; loop++)
		til_lcore_wake(loop->lcore);
	return unused;
}

static void serve(struct til_engine *engine)
{
	struct til_cm_id *listener;
	uint64_t handed_over = 0, local_packets = 0;

	for (unsigned index = 0; index < engine->lcore_count; index++) {
		must(til_cm_listen(til_lcore_stack(loops[index].lcore), FIRST_SERVICE + index, on_request,
		                   &loops[index], &listener));
		pthread_create(&loops[index].thread, NULL, serve_lcore, &loops[index]);
	}
	puts(til_engine_card(engine));
	read_input(NULL);
	printf("{\"words\": [");
	for (unsigned index = 0; index < engine->lcore_count; index++) {
		pthread_join(loops[index].thread, NULL);
		printf("%s%" PRIu64, index ? ", " : "", loops[index].words);
		handed_over += loops[index].lcore->hand_off.handed_over;
		local_packets += engine_local_port(engine)->queues[index]->rx.packets;
	}
	printf("], \"wrong\": %u, \"connections\": %u, \"handed_over\": %" PRIu64 ", \"local_packets\": %" PRIu64 "}\n",
	       wrong_words, connections, handed_over, local_packets);
}

static void take_confirmation(void *context, const struct til_payload *payload)
{
	memcpy(&((struct connection *)context)->next, payload->data, sizeof(uint32_t));
}

static void on_server_event(void *context, const struct til_cm_event *event)
{
	if (event->type != TIL_CM_ESTABLISHED)
		must(til_fail(-1, "%s", event->diagnosis));
	((struct connection *)context)->established = true;
}

static void connect_to(struct til_engine *engine, const char *card, uint16_t peer_lcore, struct connection *connection)
{
	struct til_cm_options options = {.size = sizeof(options), .peer_lcore = peer_lcore, .timeout_ns = TIMEOUT_NS};
	struct til_idle idle = {0};
	struct til_address address;
	struct til_cm_id *id;

	must(til_engine_reach(engine, card, TIMEOUT_NS, &address));
	til_lcore_receive(loops->lcore);
	create_qp(connection, take_confirmation);
	must(til_cm_connect(connection->qp, &address, FIRST_SERVICE + peer_lcore, &options, on_server_event, connection,
	                    &id));
	while (!connection->established)
		pass(loops, &idle);
}

static void stream(struct connection *connection, uint32_t words)
{
	/* Twice the window, so that a message has been acknowledged long before its memory is used again. */
	uint32_t *messages = calloc(2 * WINDOW * (size_t)words, sizeof(*messages)), sent = 0, mark = 0;
	unsigned answered_lines = 0, turn = 0;
	struct til_idle idle = {0};

	pthread_create(&loops->thread, NULL, read_input, NULL);
	while (!input_closed || connection->next != sent) {
		if (!input_closed && sent - connection->next < WINDOW * words) {
			uint32_t *message = messages + (size_t)(turn++ % (2 * WINDOW)) * words;

			for (uint32_t i = 0; i < words; i++)
				message[i] = sent++;
			send_message(connection->qp, message, words, TIL_SEND_SIGNALED);
			loops->words += words;
		}
		if (lines == answered_lines) {
			mark = sent;
		} else if ((int32_t)(connection->next - mark) > (int32_t)(4 * WINDOW * words)) {
			answered_lines++;
			puts("flowing");
		}
		pass(loops, &idle);
	}
	pthread_join(loops->thread, NULL);
	printf("{\"words\": %" PRIu64 ", \"path_mtu\": %u}\n", loops->words, til_qp_path_mtu(connection->qp));
	til_qp_abort(connection->qp, "the stream has ended");
	free(messages);
}

int main(int argc, char **argv)
{
	struct connection connection = {.loop = loops};
	struct til_settings *settings;
	struct til_engine *engine;

	setlinebuf(stdout);
	must(til_settings_load(&argc, argv, &settings));

	struct til_engine_options options = {sizeof(options), settings, argv[1],
	                                     (unsigned)til_settings_number(settings, "lcores")};

	must(til_engine_open(&options, &engine));
	for (unsigned index = 0; index < options.lcores; index++) {
		loops[index].lcore = til_engine_lcore(engine, index);
		must(til_pd_create(til_lcore_stack(loops[index].lcore), &loops[index].pd));
		must(til_cq_create(til_lcore_stack(loops[index].lcore), 4096, &loops[index].cq));
	}
	if (argc == 5) {
		connect_to(engine, argv[2], (uint16_t)strtoul(argv[3], NULL, 10), &connection);
		stream(&connection, (uint32_t)strtoul(argv[4], NULL, 10));
	} else {
		serve(engine);
	}
	til_engine_close(engine);
	til_settings_free(settings);
	return 0;
}
