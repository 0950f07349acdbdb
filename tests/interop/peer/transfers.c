/*
 * Every operation, in both directions at once, at sizes around each multiple of the path MTU. Each message has its own
 * slot at the same offset in both ends' memory, and in the end every byte is compared, between the slots too.
 */
#include "scenarios.h"

#include <string.h>

enum {
	SIZES = 9 + 3 * 7 + 1,
	DATA_OPCODES = READ + 1,
	MESSAGES = SIZES * DATA_OPCODES,
	ADDITIONS = 40,
	ATOMICS = ADDITIONS + 2,
	WORKS = MESSAGES + ATOMICS + 1,
	GAP = 7,
	/* Memory: what is sent or read from; what lands; the word for atomics, and their results. */
	OUTGOING = 0,
	INCOMING = MEMORY_SIZE / 2 - 4096,
	WORDS = MEMORY_SIZE - 4096,
	RECEIVE_BIT = 1 << 16,
};

#define STEP UINT64_C(0x100000003)
#define SWAPPED UINT64_C(0x0102030405060708)

struct plan {
	struct work works[WORKS];
	size_t offsets[MESSAGES + 1];
	unsigned receives;
};

static uint32_t size_of(unsigned index, uint32_t mtu)
{
	if (index < 9)
		return index;
	return index < SIZES - 1 ? (index - 9) / 7 * mtu + mtu - 3 + (index - 9) % 7 : 70 * 1024 + 5;
}

static uint8_t byte_of(bool active, size_t offset)
{
	return (uint8_t)(offset % 251 + offset / 251 + (active ? 1 : 77));
}

static bool takes_receive(enum opcode opcode)
{
	return opcode == SEND || opcode == SEND_IMM || opcode == WRITE_IMM;
}

static void plan_messages(struct plan *plan, const struct session *session)
{
	for (unsigned i = 0; i < MESSAGES; i++) {
		struct work *work = &plan->works[i];
		size_t offset = plan->offsets[i];

		work->opcode = i % DATA_OPCODES;
		work->length = size_of(i / DATA_OPCODES, session->terms.path_mtu);
		work->local = session->memory + offset + (work->opcode == READ ? INCOMING : OUTGOING);
		work->remote = offset + (work->opcode == READ ? OUTGOING : INCOMING);
		work->immediate = 0xa0b0c000 + i;
		plan->offsets[i + 1] = offset + work->length + GAP;
		if (takes_receive(work->opcode)) {
			peer_post_recv(RECEIVE_BIT | i, session->memory + INCOMING + offset, work->length);
			plan->receives++;
		}
	}
}

/* Additions, a swap that fails and one that succeeds; then a SEND that says that all is done. */
static void plan_atomics_and_end(struct plan *plan, const struct session *session)
{
	for (size_t i = 0; i < ATOMICS; i++)
		plan->works[MESSAGES + i] = (struct work){
		        .opcode = i < ADDITIONS ? FETCH_ADD : COMPARE_SWAP,
		        .local = session->memory + WORDS + (i + 1) * sizeof(uint64_t),
		        .length = sizeof(uint64_t),
		        .remote = WORDS,
		        .compare_add = i == ATOMICS - 1 ? ADDITIONS * STEP : STEP,
		        .swap = SWAPPED,
		};
	plan->works[WORKS - 1] = (struct work){.opcode = SEND, .local = session->memory};
	peer_post_recv(RECEIVE_BIT | (WORKS - 1), session->memory, 0);
	plan->receives++;
}

static void check_receive(const struct plan *plan, const struct completion *completion)
{
	unsigned index = completion->id & (RECEIVE_BIT - 1);
	const struct work *work = &plan->works[index];

	REQUIRE(completion->length == work->length, "message %u has %u bytes, not %u", index, completion->length,
	        work->length);
	REQUIRE(completion->has_immediate == (work->opcode != SEND), "message %u has the wrong flags", index);
	REQUIRE(!completion->has_immediate || completion->immediate == work->immediate,
	        "message %u has the wrong immediate", index);
}

static void carry_out(struct plan *plan, const struct session *session)
{
	/* The passive end's last acknowledgement may be lost to the disconnection. */
	unsigned awaited = session->active ? WORKS : WORKS - 1;

	for (unsigned posted = 0, sent = 0, received = 0;
	     posted < WORKS || sent < awaited || received < plan->receives;) {
		if (posted < WORKS && posted - sent < (posted == WORKS - 1 ? 1 : SEND_DEPTH)) {
			struct work *work = &plan->works[posted];

			work->id = posted++;
			work->remote += session->remote.address;
			work->rkey = session->remote.rkey;
			peer_post_send(work);
			continue;
		}

		struct completion completion = peer_await_completion();

		if (completion.id == awaited)
			continue;
		REQUIRE(completion.status == SUCCESS, "work %#x ended with status %d", (unsigned)completion.id,
		        completion.status);
		if (completion.id & RECEIVE_BIT) {
			check_receive(plan, &completion);
			received++;
		} else {
			REQUIRE(completion.id == sent, "work %u completed before work %u", (unsigned)completion.id,
			        sent);
			sent++;
		}
	}
}

static void check_memory(const struct plan *plan, const struct session *session)
{
	uint64_t words[ATOMICS + 1];

	for (unsigned i = 0; i < MESSAGES; i++) {
		const struct work *work = &plan->works[i];

		for (size_t at = 0, offset = plan->offsets[i]; at < work->length + GAP; at++, offset++)
			REQUIRE(session->memory[INCOMING + offset] ==
			                (at < work->length ? byte_of(!session->active, offset) : 0),
			        "byte %zu after opcode %d of %u bytes is wrong", at, work->opcode, work->length);
	}
	memcpy(words, session->memory + WORDS, sizeof(words));
	REQUIRE(words[0] == SWAPPED, "the word holds %#llx after the swaps", (unsigned long long)words[0]);
	for (unsigned i = 0; i < ATOMICS; i++)
		REQUIRE(words[i + 1] == (i < ADDITIONS ? i : ADDITIONS) * STEP, "atomic %u returned %#llx", i,
		        (unsigned long long)words[i + 1]);
}

void run_transfers(struct session *session)
{
	struct plan plan = {0};

	session_begin(session);
	plan_messages(&plan, session);
	plan_atomics_and_end(&plan, session);
	for (size_t offset = 0; offset < plan.offsets[MESSAGES]; offset++)
		session->memory[OUTGOING + offset] = byte_of(session->active, offset);
	memset(session->memory + INCOMING, 0, plan.offsets[MESSAGES]);
	memset(session->memory + WORDS, 0, MEMORY_SIZE - WORDS);
	session_establish(session);
	REQUIRE(peer_path_mtu() == session->terms.path_mtu, "the path MTU is %u", peer_path_mtu());
	carry_out(&plan, session);
	session_end(session);
	check_memory(&plan, session);
}
