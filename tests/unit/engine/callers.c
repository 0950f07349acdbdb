/* Local peers that do not play by the rules, and more of them than there is room for. */
#include "engine/guest.h"
#include "engine/state.h"
#include "support.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

static struct til_engine *host, *guest;

static void open_both(void)
{
	host = open_engine(1, NULL);
	guest = open_engine(1, NULL);
}

static void close_both(void)
{
	til_engine_close(guest);
	til_engine_close(host);
}

TestSuite(callers, .init = open_both, .fini = close_both);

static struct greeting hello_from_port(uint16_t port)
{
	return (struct greeting){
	        .version = SHM_LAYOUT_VERSION, .kind = GREETING_HELLO, .lcores = 1, .address.udp_port = port};
}

/* The socket stays open, and with it any link. */
static struct greeting answer_to(struct greeting hello, int bells)
{
	struct pollfd readable = {.fd = greeting_connect(til_engine_address(host)), .events = POLLIN};
	struct greeting_files files;
	struct greeting answer;

	cr_assert_eq(greeting_send(readable.fd, &hello, (struct greeting_files){bells, -1}), 0);
	cr_assert_eq(poll(&readable, 1, PATIENCE_NS / 1000000), 1);
	cr_assert_eq(greeting_receive(readable.fd, &answer, &files), 0);
	greeting_close_files(&files);
	return answer;
}

Test(callers, bad_greetings_and_silent_callers_keep_nobody_else_out)
{
	struct greeting future = hello_from_port(1), crowd = hello_from_port(2), two = hello_from_port(3);

	future.version++;
	crowd.lcores = TIL_MAX_LCORES + 1;
	two.lcores = 2;
	for (int i = 0; i < MAX_CALLERS + 10; i++)
		cr_assert_geq(greeting_connect(til_engine_address(host)), 0);
	cr_expect_eq(answer_to(future, guest->bells_fd).kind, GREETING_REFUSED);
	cr_expect_eq(answer_to(crowd, guest->bells_fd).kind, GREETING_REFUSED);
	cr_expect_eq(answer_to(two, guest->bells_fd).kind, GREETING_REFUSED, "it has too few doorbells");
	cr_expect_eq(answer_to(hello_from_port(4), -1).kind, GREETING_REFUSED);
	reach(guest, host);
	cr_expect_eq(peers_count(host), 1);
}

Test(callers, one_link_too_many_is_refused_at_once_with_the_limit)
{
	struct til_address address;

	for (uint16_t port = 1; port <= TIL_MAX_LINKS; port++)
		cr_assert_eq(answer_to(hello_from_port(port), guest->bells_fd).kind, GREETING_WELCOME);
	cr_expect_eq(til_engine_reach(guest, til_engine_card(host), PATIENCE_NS, &address), -EMLINK);
	EXPECT_ERROR_HAS("the most local links that an endpoint can, 64");
}

Test(callers, a_peer_that_never_answers_costs_only_the_timeout)
{
	struct til_address silent = *til_engine_address(host), address;
	char card[TIL_ADDRESS_TEXT_MAX];

	silent.udp_port++;
	cr_assert_geq(greeting_listen(&silent), 0);
	cr_expect_eq(til_engine_reach(guest, til_address_format(&silent, card), SECOND_NS / 20, &address), -ETIMEDOUT);
	EXPECT_ERROR_HAS("is its process stopped?");
	cr_expect_eq(peers_count(guest), 0);
}

Test(callers, a_wild_descriptor_stays_inside_the_links_memory)
{
	struct til_lcore *sender = til_engine_lcore(guest, 0), *receiver = til_engine_lcore(host, 0);
	struct til_frame frame;

	reach(guest, host);

	const uint8_t *slots = receiver->local.lanes[link_to(receiver, guest)]->pairs->in_slots;

	sender->local.lanes[link_to(sender, host)]->pairs->out->descriptors[0] = UINT64_C(0x1ffffffff);
	cr_assert_eq(til_raw_receive(receiver, &frame, 1), 1);
	cr_expect(frame.data >= slots && frame.data + frame.length <= slots + SHM_SLOTS * SHM_SLOT_BYTES);
}
