/* Local peers that do not play by the rules, and more of them than there is room for. */
#include "engine/engine.h"
#include "host/descriptors.h"
#include "port/shm/peers.h"
#include "port/shm/queue.h"
#include "support.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static struct til_engine *server, *client;

static void open_both(void)
{
	server = open_engine(1, NULL);
	client = open_engine(1, NULL);
}

static void close_both(void)
{
	til_engine_close(client);
	til_engine_close(server);
}

TestSuite(handshake, .init = open_both, .fini = close_both);

static struct handshake request_from_port(uint16_t port)
{
	return (struct handshake){
	        .version = SHM_LAYOUT_VERSION, .kind = HANDSHAKE_REQUEST, .lcores = 1, .address.udp_port = port};
}

/* The socket stays open, and with it any link. */
static struct handshake answer_to(struct handshake request, int doorbells)
{
	struct pollfd readable = {.fd = handshake_connect(til_engine_address(server), geteuid()), .events = POLLIN};
	struct handshake_fds files;
	struct handshake answer;

	cr_assert_eq(handshake_send(readable.fd, &request, (struct handshake_fds){doorbells, -1}), 0);
	cr_assert_eq(poll(&readable, 1, PATIENCE_NS / 1000000), 1);
	cr_assert_eq(handshake_receive(readable.fd, &answer, &files), 0);
	handshake_close_fds(&files);
	return answer;
}

Test(handshake, bad_requests_and_silent_sockets_keep_nobody_else_out)
{
	struct handshake future = request_from_port(1), too_many = request_from_port(2), two = request_from_port(3);

	future.version++;
	too_many.lcores = TIL_MAX_LCORES + 1;
	two.lcores = 2;
	for (int i = 0; i < SHM_MAX_PENDING + 10; i++)
		cr_assert_geq(handshake_connect(til_engine_address(server), geteuid()), 0);
	cr_expect_eq(answer_to(future, client->port_config.doorbells_fd).kind, HANDSHAKE_REFUSED);
	cr_expect_eq(answer_to(too_many, client->port_config.doorbells_fd).kind, HANDSHAKE_REFUSED);
	cr_expect_eq(answer_to(two, client->port_config.doorbells_fd).kind, HANDSHAKE_REFUSED,
	             "it has too few doorbells");
	cr_expect_eq(answer_to(request_from_port(4), -1).kind, HANDSHAKE_REFUSED);
	reach(client, server);
	cr_expect_eq(count_local_links(server), 1);
}

Test(handshake, memory_that_its_owner_could_shrink_is_refused)
{
	int unsealed = memfd_create("doorbells", 0);

	cr_assert_eq(ftruncate(unsealed, sizeof(struct doorbell)), 0);
	cr_expect_eq(answer_to(request_from_port(1), unsealed).kind, HANDSHAKE_REFUSED);
}

Test(handshake, one_link_too_many_is_refused_at_once_with_the_limit)
{
	struct til_address address;

	for (uint16_t port = 1; port <= TIL_MAX_LINKS; port++)
		cr_assert_eq(answer_to(request_from_port(port), client->port_config.doorbells_fd).kind,
		             HANDSHAKE_ACCEPT);
	cr_expect_eq(til_engine_reach(client, til_engine_card(server), PATIENCE_NS, &address), -EMLINK);
	EXPECT_ERROR_HAS("the most local links that an endpoint can, 64");
}

Test(handshake, a_peer_that_never_answers_costs_only_the_timeout)
{
	struct til_address silent = *til_engine_address(server), address;
	char locator[TIL_ADDRESS_TEXT_MAX];

	silent.udp_port++;
	cr_assert_geq(handshake_listen(&silent), 0);
	cr_expect_eq(til_engine_reach(client, til_address_format(&silent, locator), SECOND_NS / 20, &address),
	             -ETIMEDOUT);
	EXPECT_ERROR_HAS("is its process stopped?");
	cr_expect_eq(count_local_links(client), 0);
}

Test(handshake, a_wild_descriptor_stays_inside_the_links_memory)
{
	struct til_lcore *sender = til_engine_lcore(client, 0), *receiver = til_engine_lcore(server, 0);
	struct til_frame frame;

	reach(client, server);

	const uint8_t *slots =
	        ((struct shm_queue *)receiver->ports.queues[0])->views[link_to(receiver, client)]->pairs->in_slots;

	((struct shm_queue *)sender->ports.queues[0])->views[link_to(sender, server)]->pairs->out->descriptors[0] =
	        UINT64_C(0x1ffffffff);
	cr_assert_eq(til_raw_receive(receiver, &frame, 1), 1);
	cr_expect(frame.data >= slots && frame.data + frame.length <= slots + SHM_SLOTS * SHM_SLOT_BYTES);
}
