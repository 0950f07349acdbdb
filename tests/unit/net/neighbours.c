/* One stack at 192.0.2.2/25, driven by hand. The frames are written out, so that no code of the stack's makes them. */
#include "net/net.h"

#include <criterion/criterion.h>
#include <stdio.h>

#define OWN_MAC "020000000002"
#define PEER_MAC "020000000001"
#define ARP(operation)                                                                                                 \
	"0806"                                                                                                         \
	"000108000604000" operation
#define WHO_HAS_US                                                                                                     \
	"ffffffffffff" PEER_MAC ARP("1") PEER_MAC "c0000201"                                                           \
	                                          "000000000000"                                                       \
	                                          "c0000202"
#define PEER_IS_AT(mac) OWN_MAC mac ARP("2") mac "c0000201" OWN_MAC "c0000202"
#define WHO_HAS_PEER                                                                                                   \
	"ffffffffffff" OWN_MAC ARP("1") OWN_MAC "c0000202"                                                             \
	                                        "000000000000"                                                         \
	                                        "c0000201"
#define PING(checksum)                                                                                                 \
	OWN_MAC PEER_MAC "0800"                                                                                        \
	                 "4500001f000040004001b6dac0000201c0000202"                                                    \
	                 "0800" checksum "00010002616263"

static struct til_stack *stack;
static struct til_link_options link_options;
static uint64_t now_ns = NET_S;
static uint8_t mac[6];

static struct til_address address_of(const char *text)
{
	struct til_address address;

	cr_assert_eq(til_address_parse(text, &address), 0);
	return address;
}

/* The next frame out, in hexadecimal and without trailing zeros; "" if there is none. */
static const char *sent(void)
{
	static char text[2 * TIL_MAX_FRAME + 1];
	uint8_t bytes[TIL_MAX_FRAME];
	struct til_frame frame = {.data = bytes};
	size_t length = til_stack_transmit(stack, 0, &frame, 1, now_ns) ? frame.length : 0;

	while (length && !bytes[length - 1])
		length--;
	text[0] = '\0';
	for (size_t i = 0; i < length; i++)
		snprintf(text + 2 * i, 3, "%02x", bytes[i]);
	return text;
}

static void receive(const char *text)
{
	size_t length = strlen(text) / 2;
	struct til_frame frame = {.data = malloc(length + 1), .length = (uint16_t)length};

	for (size_t i = 0; i < length; i++)
		frame.data[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
	til_stack_receive(stack, 0, &frame, 1, now_ns);
	free(frame.data);
}

static unsigned frames_during(uint64_t duration_ns)
{
	unsigned count = 0;

	for (uint64_t end_ns = now_ns + duration_ns; now_ns < end_ns; now_ns += NET_MS)
		for (til_stack_advance(stack, now_ns); *sent();)
			count++;
	return count;
}

static bool resolves(const char *peer)
{
	struct til_address address = address_of(peer);

	return til_net_resolve(stack, 0, &address, mac);
}

static void bring_up(void)
{
	cr_assert_eq(til_stack_link_up(stack, 0, &link_options), 0, "%s", til_last_error());
	frames_during(NET_MS);
}

static void set_up(void)
{
	struct til_stack_options options = {.size = sizeof(options), .address = address_of("192.0.2.2")};

	cr_assert_eq(til_stack_create(&options, &stack), 0, "%s", til_last_error());
	link_options = (struct til_link_options){
	        .size = sizeof(link_options), .mac = {2, 0, 0, 0, 0, 2}, .mtu = 1500, .prefix_length = 25};
	bring_up();
}

static void tear_down(void)
{
	til_stack_destroy(stack);
}

TestSuite(neighbours, .init = set_up, .fini = tear_down);

Test(neighbours, a_request_for_our_address_is_answered_and_its_sender_remembered)
{
	receive(WHO_HAS_US);
	cr_expect_str_eq(sent(), PEER_MAC OWN_MAC ARP("2") OWN_MAC "c0000202" PEER_MAC "c0000201");
	cr_expect(resolves("192.0.2.1") && mac[5] == 1);
	cr_expect_str_eq(sent(), "");
}

Test(neighbours, an_echo_is_answered_unless_its_checksum_is_wrong)
{
	receive(PING("339a"));
	cr_expect_str_eq(sent(), PEER_MAC OWN_MAC "0800"
	                                          "4500001f000040004001b6dac0000202c0000201"
	                                          "00003b9a00010002616263");
	receive(PING("339b"));
	cr_expect_str_eq(sent(), "");
	cr_expect_eq(stack->links[0]->counters.drop_bad_icmp, 1);
}

Test(neighbours, a_frame_cut_short_anywhere_draws_no_answer)
{
	static const char *const frames[] = {WHO_HAS_US, PING("339a")};

	for (size_t i = 0; i < 2; i++) {
		for (size_t length = 0; length < strlen(frames[i]); length += 2) {
			char *text = strndup(frames[i], length);

			receive(text);
			cr_expect_str_eq(sent(), "", "%s", text);
			free(text);
		}
	}
}

Test(neighbours, what_the_kernel_answers_is_not_answered_twice)
{
	link_options.kernel_answers = true;
	bring_up();
	receive(WHO_HAS_US);
	receive(PING("339a"));
	cr_expect_str_eq(sent(), "");
}

Test(neighbours, a_peer_beyond_the_prefix_is_reached_through_the_gateway)
{
	struct til_address near = address_of("192.0.2.127"), far = address_of("192.0.2.128");

	cr_expect(til_net_links_to(stack, &near) && !til_net_links_to(stack, &far));
	memcpy(link_options.gateway, address_of("192.0.2.1").ip, 16);
	bring_up();
	cr_expect_not(resolves("192.0.2.128"));
	cr_expect_str_eq(sent(), WHO_HAS_PEER);
	receive(PEER_IS_AT(PEER_MAC));
	cr_expect(resolves("198.51.100.9") && mac[5] == 1);
}

Test(neighbours, requests_back_off_and_stop)
{
	for (int i = 0; i < 100; i++)
		cr_assert_not(resolves("192.0.2.1"));
	cr_expect_eq(frames_during(10 * NET_MS), 3);
	cr_expect_eq(frames_during(5 * NET_S), 13);
	cr_expect_eq(til_stack_next_deadline(stack), TIL_NEVER);
}

Test(neighbours, an_old_answer_serves_while_it_is_checked_and_is_then_replaced_or_forgotten)
{
	resolves("192.0.2.1");
	receive(PEER_IS_AT(PEER_MAC));
	cr_expect_eq(frames_during(31 * NET_S), 1, "an idle neighbour costs nothing");
	cr_expect(resolves("192.0.2.1") && mac[5] == 1);
	cr_expect_str_eq(sent(), WHO_HAS_PEER);
	receive(PEER_IS_AT("020000000009"));
	cr_expect(resolves("192.0.2.1") && mac[5] == 9);

	frames_during(31 * NET_S);
	cr_expect(resolves("192.0.2.1"));
	frames_during(5 * NET_S);
	cr_expect_not(resolves("192.0.2.1"));
}

Test(neighbours, a_flood_of_strangers_pushes_out_no_next_hop)
{
	resolves("192.0.2.1");
	receive(PEER_IS_AT(PEER_MAC));
	for (unsigned i = 0; i < 2 * NET_MAX_HOSTS; i++) {
		char text[sizeof(WHO_HAS_US)];

		snprintf(text, sizeof(text), "%.56s0a00%04x%s", WHO_HAS_US, i & 0xffff, &WHO_HAS_US[64]);
		receive(text);
		sent();
	}
	cr_expect_eq(stack->net->host_count, NET_MAX_HOSTS / 2);
	cr_expect(resolves("192.0.2.1"));
}

static void remember_question(void *context, unsigned link, const uint8_t ip[16])
{
	cr_expect_eq(link, 0);
	memcpy(context, ip, 16);
}

Test(neighbours, a_driver_may_find_the_next_hops)
{
	uint8_t asked[16] = {0};

	link_options.driver_resolves = true;
	link_options.prefix_length = 0;
	bring_up();
	til_stack_set_resolver(stack, remember_question, asked);
	cr_expect_not(resolves("198.51.100.9"));
	cr_expect_eq(frames_during(NET_S), 0, "no ARP is sent");
	cr_expect_arr_eq(asked, address_of("198.51.100.9").ip, 16);
	til_stack_set_neighbour(stack, 0, asked, (uint8_t[]){2, 0, 0, 0, 0, 7});
	cr_expect(resolves("198.51.100.9") && mac[5] == 7);
}
