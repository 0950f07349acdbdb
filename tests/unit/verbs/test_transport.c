/* The verbs transport's receive queue and regions. tests/interop runs whole jobs on it. */
#include "fake_nic.h"
#include "transport/verbs/verbs_transport.h"

#include <criterion/criterion.h>
#include <string.h>
#include <sys/resource.h>
#include <tillite/address.h>

static struct ps_transport *transport;
static struct ps_channel *channels[2];
static uint32_t delivered;
static rlim_t memory_lock_limit = RLIM_INFINITY;

/* Only root could raise the real limit. */
int getrlimit(__rlimit_resource_t resource, struct rlimit *limit)
{
	if (resource != RLIMIT_MEMLOCK)
		return prlimit(0, resource, NULL, limit);
	*limit = (struct rlimit){memory_lock_limit, memory_lock_limit};
	return 0;
}

static void on_connected(void *context, const void *data, size_t bytes)
{
	(void)context;
	(void)data;
	(void)bytes;
}

static void on_received(void *context, const struct til_payload *payload)
{
	(void)context;
	cr_assert_arr_eq(payload->data, &delivered, sizeof(delivered), "SEND %u holds another's bytes", delivered);
	delivered++;
}

static void poll_until_idle(void)
{
	while (transport->ops->poll(transport))
		continue;
}

static void connect_channels(void)
{
	static const struct ps_channel_events events = {on_connected, on_received};
	struct ps_connect how = {.request_data = "", .events = &events};
	struct til_settings *settings;

	cr_assert_eq(til_settings_load(NULL, NULL, &settings), 0);
	cr_assert_eq(til_address_parse("192.0.2.1:4791", &how.peer), 0);
	cr_assert_eq(ps_verbs_transport_create(settings, &transport), 0, "%s", til_last_error());
	til_settings_free(settings);
	for (int i = 0; i < 2; i++)
		cr_assert_eq(transport->ops->connect(transport, &how, &channels[i]), 0);
	poll_until_idle();
	cr_assert_eq(nic.queue_pairs, 2, "%s", til_last_error());
}

static void close_all(void)
{
	for (int i = 0; i < 2; i++)
		if (channels[i])
			channels[i]->ops->destroy(channels[i]);
	transport->ops->destroy(transport);
	cr_expect(!nic.queue_pairs && !nic.regions, "%u queue pairs and %u regions leak", nic.queue_pairs, nic.regions);
}

/* How many SENDs the NIC takes while nobody polls. Each is then checked. */
static uint32_t flood(uint32_t queue_pair)
{
	uint32_t count = 0;

	while (fake_nic_receive(queue_pair, count))
		count++;
	delivered = 0;
	poll_until_idle();
	cr_expect_eq(delivered, count);
	return count;
}

Test(verbs, destroying_a_channel_with_unpolled_sends_frees_it_and_costs_the_others_no_buffer)
{
	connect_channels();
	for (uint32_t i = 0; i < 100; i++)
		cr_assert(fake_nic_receive(1, i));
	channels[0]->ops->destroy(channels[0]);
	channels[0] = NULL;
	poll_until_idle();
	cr_expect_eq(delivered, 0, "a destroyed channel has no events");
	for (uint64_t give_up_ns = til_clock_ns() + UINT64_C(20000000000); nic.queue_pairs > 1; poll_until_idle())
		if (til_clock_ns() > give_up_ns)
			cr_assert_fail("the destroyed channel keeps its queue pair");
	cr_expect_eq(flood(2), 256);
	close_all();
}

Test(verbs, the_receive_queue_grows_to_what_is_reserved_and_no_further_than_its_limit)
{
	connect_channels();
	transport->ops->reserve_receives(transport, 256);
	cr_expect_eq(nic.pinned_bytes, 6 << 20);
	transport->ops->reserve_receives(transport, 1000);
	cr_expect_eq(flood(1), 1024);
	transport->ops->reserve_receives(transport, UINT64_MAX);
	cr_expect_eq(flood(2), 3840);
	cr_expect_eq(flood(1), 3840, "every buffer comes back");
	close_all();
}

static uint32_t most_receives(void)
{
	connect_channels();
	transport->ops->reserve_receives(transport, UINT64_MAX);
	transport->ops->reserve_receives(transport, UINT64_MAX);

	uint32_t count = flood(1);

	close_all();
	return count;
}

Test(verbs, added_receives_take_an_eighth_of_a_memory_lock_limit_at_most)
{
	memory_lock_limit = 64 << 20;
	cr_expect_eq(most_receives(), 256 + 1024);
}

Test(verbs, the_receive_queue_keeps_within_the_devices_limit)
{
	nic.max_srq_wr = 1000;
	cr_expect_eq(most_receives(), 768);
}

Test(verbs, receives_that_cannot_be_pinned_are_done_without)
{
	nic.pinnable_bytes = 9 << 20;
	cr_expect_eq(most_receives(), 512);
}

Test(verbs, every_region_asks_for_relaxed_ordering)
{
	static char writable[100], constant[100], answer[2 * PS_WRITE_MAX];
	struct ps_window window;

	connect_channels();
	nic.read_only = constant;
	cr_assert_eq(transport->ops->register_memory(transport, writable, sizeof(writable), 0, -1), 0);
	cr_assert_eq(transport->ops->register_memory(transport, constant, sizeof(constant), 0, -1), 0);
	cr_assert_eq(channels[0]->ops->open_window(channels[0], answer, sizeof(answer), &window), 0);
	cr_expect_eq(nic.regions, 4 + 3, "the pools, and those three");
	cr_expect_eq(nic.ordered_regions, 0);
	channels[0]->ops->close_window(channels[0], &window, true);
	close_all();
}
