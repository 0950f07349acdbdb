#include "engine/engine.h"
#include "port/shm/queue.h"
#include "support.h"

#include <sched.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static struct til_engine *a, *b;
static struct til_lcore *lcore_a, *lcore_b;

static void open_pair(unsigned lcores_of_b)
{
	a = open_engine(1, NULL);
	b = open_engine(lcores_of_b, NULL);
	lcore_a = til_engine_lcore(a, 0);
	lcore_b = til_engine_lcore(b, 0);
}

static void close_pair(void)
{
	til_engine_close(a);
	til_engine_close(b);
}

TestSuite(local, .fini = close_pair);

Test(local, frames_of_every_length_arrive_whole_in_order_and_aligned)
{
	open_pair(1);
	reach(a, b);

	unsigned link = link_to(lcore_a, b);
	struct til_frame frame;

	link_to(lcore_b, a);
	for (unsigned length = 4; length <= TIL_MAX_FRAME; length++) {
		if (!send_numbered(lcore_a, link, 0, length, (uint16_t)length) ||
		    til_raw_receive(lcore_b, &frame, 1) != 1 || frame.length != length || number_of(&frame) != length)
			cr_assert_fail("the frame of %u bytes did not arrive", length);
	}
	cr_expect_eq((uintptr_t)(frame.data + TIL_RAW_ALIGNED_AT) % 64, 0, "a payload starts a cache line");
}

Test(local, a_full_link_holds_the_sender_back_and_loses_nothing)
{
	open_pair(1);
	reach(a, b);

	unsigned link = link_to(lcore_a, b), sent = 0, received = 0;
	struct til_frame frames[TIL_RAW_BURST];

	link_to(lcore_b, a);
	while (received < 10 * SHM_SLOTS) {
		while (send_numbered(lcore_a, link, 0, sent, 1000))
			sent++;
		cr_assert_leq(sent - received, SHM_SLOTS);

		unsigned n = til_raw_receive(lcore_b, frames, 7);

		while (send_numbered(lcore_a, link, 0, sent, 1000))
			sent++;
		for (unsigned i = 0; i < n; i++)
			cr_assert_eq(number_of(&frames[i]), received++, "a lent frame is not written over");
	}
}

Test(local, each_frame_goes_to_the_lcore_that_it_names_and_any_lcore_can_answer)
{
	open_pair(3);
	reach(a, b);
	for (uint32_t number = 0; number < 3 * SHM_SLOTS; number++) {
		struct til_lcore *named = til_engine_lcore(b, number % 3);
		unsigned back = link_to(named, a);
		struct til_frame frames[2];

		cr_assert(send_numbered(lcore_a, link_to(lcore_a, b), number % 3, number, 64));
		cr_assert_eq(til_raw_receive(til_engine_lcore(b, (number + 1) % 3), frames, 2), 0);
		cr_assert_eq(til_raw_receive(named, frames, 2), 1);
		cr_assert(send_numbered(named, back, 0, number_of(frames), 64));
		cr_assert_eq(til_raw_receive(lcore_a, frames, 2), 1);
		cr_assert_eq(number_of(frames), number);
	}
}

Test(local, an_engine_reaches_itself)
{
	struct til_frame frame;

	open_pair(1);
	reach(a, a);
	cr_assert(send_numbered(lcore_a, link_to(lcore_a, a), 0, 7, 64));
	cr_assert_eq(til_raw_receive(lcore_a, &frame, 1), 1);
	cr_expect_eq(number_of(&frame), 7);
}

static pthread_barrier_t both_ready;

static void *reach_back(void *unused)
{
	pthread_barrier_wait(&both_ready);
	reach(b, a);
	return unused;
}

Test(local, two_engines_that_reach_each_other_at_once_share_one_link)
{
	pthread_barrier_init(&both_ready, NULL, 2);
	for (int round = 0; round < 40; round++) {
		struct til_frame frame;
		pthread_t other;

		close_pair();
		open_pair(1);
		pthread_create(&other, NULL, reach_back, NULL);
		pthread_barrier_wait(&both_ready);
		reach(a, b);
		pthread_join(other, NULL);
		cr_assert(count_local_links(a) == 1 && count_local_links(b) == 1, "%u and %u links",
		          count_local_links(a), count_local_links(b));
		cr_assert(send_numbered(lcore_a, link_to(lcore_a, b), 0, 1, 64));
		link_to(lcore_b, a);
		cr_assert_eq(til_raw_receive(lcore_b, &frame, 1), 1);
	}
}

Test(local, a_quiet_link_among_many_is_heard_while_another_floods)
{
	enum {
		PEERS = 20
	};
	struct til_engine *peers[PEERS];
	struct til_frame frames[TIL_RAW_BURST];
	unsigned bursts = 0;
	bool heard = false;

	open_pair(1);
	reach(a, b);
	for (int i = 0; i < PEERS; i++) {
		reach(peers[i] = open_engine(1, NULL), b);
		link_to(lcore_b, peers[i]);
	}
	for (unsigned link = link_to(lcore_a, b), i = 0; !heard; i++) {
		struct til_lcore *quiet = til_engine_lcore(peers[PEERS / 2], 0);

		while (send_numbered(lcore_a, link, 0, 0, 8))
			continue;
		if (i == 10000) {
			cr_assert_eq(__builtin_popcountll(((struct shm_queue *)lcore_b->ports.queues[0])->hot), 1,
			             "only the busy link is polled every time");
			send_numbered(quiet, link_to(quiet, b), 0, 1, 8);
		}
		for (unsigned n = til_raw_receive(lcore_b, frames, TIL_RAW_BURST); n--;)
			heard |= number_of(&frames[n]) == 1;
		if (i >= 10000)
			cr_assert_leq(++bursts, PEERS, "each quiet link has its turn");
	}
	for (int i = 0; i < PEERS; i++)
		til_engine_close(peers[i]);
}

Test(local, what_a_peer_sent_before_it_closed_is_still_received)
{
	open_pair(1);
	reach(a, b);
	link_to(lcore_b, a);
	for (uint32_t number = 0; number < 100; number++)
		send_numbered(lcore_a, link_to(lcore_a, b), 0, number, 64);
	til_engine_close(a);
	a = NULL;
	UNTIL(lcore_b->ports.has_news, usleep(100));
	til_lcore_receive(lcore_b);
	cr_expect_eq(lcore_b->ports.queues[0]->rx.packets, 100);
	UNTIL(count_local_links(b) == 0, usleep(100));
}

Test(local, a_peer_that_has_gone_or_is_elsewhere_is_named_as_that)
{
	char locator[TIL_CARD_MAX];
	struct til_address address;

	open_pair(1);
	strcpy(locator, til_engine_card(b));
	til_engine_close(b);
	b = NULL;
	cr_expect_eq(til_engine_reach(a, locator, PATIENCE_NS, &address), -ECONNREFUSED);
	EXPECT_ERROR_HAS("peer down");
	cr_expect_eq(til_engine_reach(a, "192.0.2.9:4791 host=1", PATIENCE_NS, &address), -ENETUNREACH);
	EXPECT_ERROR_HAS("set `interface`");
	cr_expect_eq(til_engine_reach(a, "nonsense", PATIENCE_NS, &address), -EINVAL);
}

Test(local, a_peer_that_restarts_at_one_address_gets_a_new_link_each_time_and_leaves_nothing_behind)
{
	const char *const *same_address = SETTINGS("address", "192.0.2.78/24");

	a = open_engine(2, NULL);

	unsigned files = count_open_files();

	for (uint32_t life = 0; life < 2 * TIL_MAX_LINKS; life++) {
		struct til_frame frame;

		b = open_engine(1, same_address);
		reach(a, b);
		for (unsigned lcore = 0; lcore < 2; lcore++) {
			lcore_a = til_engine_lcore(a, lcore);
			cr_assert(send_numbered(lcore_a, link_to(lcore_a, b), 0, life, 64));
			UNTIL(til_raw_receive(til_engine_lcore(b, 0), &frame, 1), usleep(100));
			cr_assert_eq(number_of(&frame), life);
		}
		til_engine_close(b);
	}
	b = NULL;
	UNTIL(count_open_files() == files, usleep(100));
}

Test(local, a_dead_peer_is_not_reached_over_a_link_whose_closing_is_still_unnoticed)
{
	char locator[TIL_CARD_MAX];
	struct til_address address;

	open_pair(1);
	reach(a, b);
	strcpy(locator, til_engine_card(b));
	control_stop(a);
	a->control.running = false;
	til_engine_close(b);
	b = NULL;
	cr_expect_eq(til_engine_reach(a, locator, SECOND_NS / 100, &address), -ETIMEDOUT);
}

Test(local, endpoints_with_one_address_get_their_own_udp_ports)
{
	struct til_engine *third;

	a = open_engine(1, SETTINGS("address", "192.0.2.77/24"));
	b = open_engine(1, SETTINGS("address", "192.0.2.77/24"));
	cr_expect_eq(til_engine_address(a)->udp_port, TIL_ROCE_UDP_PORT);
	cr_expect_eq(til_engine_address(b)->udp_port, TIL_ROCE_UDP_PORT + 1);
	cr_expect_eq(try_open(1, SETTINGS("address", "192.0.2.77", "udp-port", "4791"), &third), -EADDRINUSE);
	EXPECT_ERROR_HAS("192.0.2.77:4791");
}

Test(local, closing_gives_back_every_port_and_descriptor_and_the_affinity_is_untouched)
{
	cpu_set_t before, after;

	sched_getaffinity(0, sizeof(before), &before);
	til_engine_close(open_engine(1, NULL));
	sched_getaffinity(0, sizeof(after), &after);
	cr_expect(CPU_EQUAL(&before, &after));

	unsigned files = count_open_files();

	for (int round = 0; round < 20; round++) {
		open_pair(2);
		reach(a, b);
		close_pair();
	}
	a = b = NULL;
	cr_expect_eq(count_open_files(), files);
}

static bool holds_file(const char *prefix)
{
	for (int fd = 0; fd < 256; fd++) {
		char path[32], target[64] = "";

		snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
		if (readlink(path, target, sizeof(target) - 1) > 0 && !strncmp(target, prefix, strlen(prefix)))
			return true;
	}
	return false;
}

static bool inherited_engine_is_inert(void)
{
	struct til_address address;
	struct til_engine *another;

	return til_lcore_receive(lcore_a) == 0 && til_lcore_transmit(lcore_a) == 0 &&
	       til_engine_reach(a, til_engine_card(b), SECOND_NS, &address) == -ECHILD &&
	       til_engine_open(NULL, &another) == 0;
}

Test(local, a_forked_child_can_only_open_its_own_engine_and_does_not_keep_a_link_alive)
{
	int verdict[2];
	bool inert = false;

	open_pair(1);
	reach(a, b);
	cr_assert(send_numbered(lcore_b, link_to(lcore_b, a), 0, 1, 64));
	cr_assert_eq(pipe(verdict), 0);
	cr_assert(holds_file("/memfd:tillite"));

	pid_t child = fork();

	if (!child) {
		inert = !holds_file("/memfd:") && inherited_engine_is_inert();
		alarm(30);
		_exit(write(verdict[1], &inert, 1) == 1 ? pause() : 1);
	}
	close(verdict[1]);
	cr_expect(read(verdict[0], &inert, 1) == 1 && inert);
	til_engine_close(a);
	a = NULL;
	UNTIL(count_local_links(b) == 0, til_lcore_receive(lcore_b));
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
}

Test(local, an_address_of_zeros_is_no_address)
{
	a = open_engine(1, SETTINGS("address", "0.0.0.0"));
	cr_expect_eq(til_engine_address(a)->ip[12], 198, "one is made up, as without the setting");
	cr_expect_eq(try_open(1, SETTINGS("profile", "custom", "address", "0.0.0.0/24"), &b), -EADDRNOTAVAIL);
	EXPECT_ERROR_HAS("needs the setting `address`");
}
