/* usage: peer-STACK listen|connect ADDRESS SERVICE PATH_MTU SCENARIO...  Both ends are given the same scenarios. */
#include "scenarios.h"

#include <string.h>

enum {
	REJECTED_NO_LISTENER = 8,
	REJECTED_BY_PROGRAM = 28,
	SMALL = 100,
	LARGE = 10000
};

static void fill_private_data(uint8_t *data, size_t size, const struct region *region)
{
	for (size_t i = 0; i < size; i++)
		data[i] = (uint8_t)(size + i);
	memcpy(data, region, sizeof(*region));
}

static void read_private_data(const uint8_t *data, size_t size, struct region *region)
{
	for (size_t i = sizeof(*region); i < size; i++)
		REQUIRE(data[i] == (uint8_t)(size + i), "byte %zu of %zu bytes of private data is wrong", i, size);
	memcpy(region, data, sizeof(*region));
}

static void await_request(struct session *session)
{
	uint8_t data[REQUEST_DATA];

	/* Linux forgets a request that it rejects, so a copy that was already on its way arrives as a new one. */
	do {
		peer_release();
		peer_await_request(data);
		read_private_data(data, sizeof(data), &session->remote);
	} while (session->remote.scenario != session->scenario);
}

void session_begin(struct session *session)
{
	if (session->active)
		peer_aim(session->address, session->service);
	else
		await_request(session);
	session->own = (struct region){(uintptr_t)session->memory, peer_prepare(session->memory, MEMORY_SIZE),
	                               session->scenario};
}

static unsigned try_to_establish(struct session *session, uint8_t answer[ACCEPT_DATA])
{
	uint8_t data[ACCEPT_DATA];
	struct terms terms = session->terms;

	fill_private_data(data, session->active ? REQUEST_DATA : ACCEPT_DATA, &session->own);
	terms.private_data = data;
	if (session->active)
		return peer_connect(&terms, answer);
	peer_accept(&terms);
	return 0;
}

void session_establish(struct session *session)
{
	uint8_t answer[ACCEPT_DATA];
	unsigned reason = try_to_establish(session, answer);

	REQUIRE(!reason, "rejected for reason %u", reason);
	if (session->active)
		read_private_data(answer, ACCEPT_DATA, &session->remote);
}

void session_end(const struct session *session)
{
	if (session->active)
		peer_disconnect();
	peer_await_disconnection();
}

static void expect_status(enum status status)
{
	struct completion completion = peer_await_completion();

	REQUIRE(completion.status == status, "status %d where %d was due", completion.status, status);
}

static void run_late_receive(struct session *session)
{
	session_begin(session);
	memset(session->memory, session->active ? 'x' : 0, LARGE);
	session_establish(session);
	if (session->active) {
		peer_post_send(&(struct work){.opcode = SEND, .local = session->memory, .length = LARGE});
	} else {
		peer_serve_for(300);
		peer_post_recv(0, session->memory, LARGE);
	}
	expect_status(SUCCESS);
	REQUIRE(session->memory[0] == 'x' && !memcmp(session->memory, session->memory + 1, LARGE - 1), "wrong data");
	session_end(session);
}

static void run_no_receive(struct session *session)
{
	session->terms.impatient = true;
	session_begin(session);
	session_establish(session);
	if (session->active) {
		peer_post_send(&(struct work){.opcode = SEND, .local = session->memory, .length = SMALL});
		expect_status(RNR_EXCEEDED);
	}
	session_end(session);
}

static void run_forbidden(struct session *session, enum opcode opcode, uint64_t offset, uint32_t key_change)
{
	session_begin(session);
	memset(session->memory + MEMORY_SIZE - SMALL, session->active ? 'x' : 0, SMALL);
	session_establish(session);
	if (session->active) {
		struct work work = {
		        .opcode = opcode,
		        .local = session->memory + MEMORY_SIZE - SMALL,
		        .length = opcode == FETCH_ADD ? sizeof(uint64_t) : SMALL,
		        .remote = session->remote.address + offset,
		        .rkey = session->remote.rkey ^ key_change,
		};

		peer_post_send(&work);
		expect_status(REMOTE_ACCESS);
		peer_post_send(&work);
		expect_status(FLUSHED);
	}
	session_end(session);
	for (size_t i = MEMORY_SIZE - SMALL; i < MEMORY_SIZE; i++)
		REQUIRE(session->memory[i] == (session->active ? 'x' : 0), "a refused operation changed memory");
}

static void run_write_past_end(struct session *session)
{
	run_forbidden(session, WRITE, MEMORY_SIZE - SMALL + 1, 0);
}

static void run_read_wrong_key(struct session *session)
{
	run_forbidden(session, READ, 0, 0x10001);
}

static void run_atomic_past_end(struct session *session)
{
	run_forbidden(session, FETCH_ADD, MEMORY_SIZE, 0);
}

static void run_rejection(struct session *session)
{
	uint8_t data[ACCEPT_DATA];

	if (session->active) {
		session_begin(session);
		REQUIRE(try_to_establish(session, data) == REJECTED_BY_PROGRAM, "not rejected by the program");
		read_private_data(data, REJECT_DATA, &session->remote);
	} else {
		await_request(session);
		fill_private_data(data, REJECT_DATA, &session->own);
		peer_reject(data);
	}
}

static void run_no_listener(struct session *session)
{
	uint8_t data[ACCEPT_DATA];

	if (!session->active)
		return;
	session->service++;
	session_begin(session);
	REQUIRE(try_to_establish(session, data) == REJECTED_NO_LISTENER, "not rejected for want of a listener");
}

static void run_passive_disconnects(struct session *session)
{
	session_begin(session);
	peer_post_recv(0, session->memory, SMALL);
	session_establish(session);
	if (!session->active)
		peer_disconnect();
	peer_await_disconnection();
	expect_status(FLUSHED);
}

/* The client dies without a word, and the listener keeps the connection. */
static void run_vanish(struct session *session)
{
	session_begin(session);
	if (!session->active)
		peer_post_recv(0, session->memory, SMALL);
	session_establish(session);
	if (session->active)
		peer_post_send(&(struct work){.opcode = SEND, .local = session->memory, .length = SMALL});
	expect_status(SUCCESS);
	if (session->active) {
		puts("ok vanish");
		_Exit(EXIT_SUCCESS);
	}
	peer_leak();
}

static const struct {
	const char *name;
	void (*run)(struct session *session);
} scenarios[] = {
        {"transfers", run_transfers},
        {"late-receive", run_late_receive},
        {"no-receive", run_no_receive},
        {"write-past-end", run_write_past_end},
        {"read-wrong-key", run_read_wrong_key},
        {"atomic-past-end", run_atomic_past_end},
        {"rejection", run_rejection},
        {"no-listener", run_no_listener},
        {"passive-disconnects", run_passive_disconnects},
        {"vanish", run_vanish},
};

static void run(struct session session, const char *name)
{
	size_t i = 0;

	while (i < sizeof(scenarios) / sizeof(*scenarios) && strcmp(scenarios[i].name, name) != 0)
		i++;
	REQUIRE(i < sizeof(scenarios) / sizeof(*scenarios), "there is no scenario '%s'", name);
	session.scenario = (uint32_t)i;
	scenarios[i].run(&session);
	peer_release();
	printf("ok %s\n", name);
}

int main(int argc, char **argv)
{
	static _Alignas(4096) uint8_t memory[MEMORY_SIZE];

	setvbuf(stdout, NULL, _IOLBF, 0);
	REQUIRE(argc > 5, "usage: %s listen|connect ADDRESS SERVICE PATH_MTU SCENARIO...", argv[0]);

	struct session session = {
	        .active = strcmp(argv[1], "connect") == 0,
	        .address = argv[2],
	        .service = (uint16_t)strtoul(argv[3], NULL, 10),
	        .terms.path_mtu = (uint32_t)strtoul(argv[4], NULL, 10),
	        .memory = memory,
	};

	/* Unequal, so that each end must keep to what was agreed. */
	session.terms.read_depth = session.active ? 8 : 3;
	peer_open();
	if (!session.active) {
		peer_listen(session.address, session.service);
		puts("listening");
	}
	for (int i = 5; i < argc; i++)
		run(session, argv[i]);
	peer_close();
	return EXIT_SUCCESS;
}
