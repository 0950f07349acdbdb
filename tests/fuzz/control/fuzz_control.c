/* Both ends of the control protocol: a member's here, and the scheduler's in scheduler.c. */
#include "cluster/member/internal.h"
#include "script.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void ignore_failure(void *context, const char *why)
{
	(void)context, (void)why;
}

static void check_presence(void *member, uint32_t rank, enum ps_presence presence, uint32_t incarnation)
{
	(void)incarnation;
	if (rank >= ps_member_info(member)->worker_capacity + ps_member_info(member)->reader_capacity ||
	    presence > PS_WORKER_DIED)
		abort();
}

static void hold(void *member, uint32_t order)
{
	ps_member_checkpoint_held(member, order, 1, NULL, 0);
}

static void advance(void *member, uint32_t order, uint64_t step, const void *rounds, size_t count)
{
	ps_member_checkpoint_reached(member, order, count ? ps_round_at(rounds, count - 1).number : step, true, NULL,
	                             0);
}

static void release(void *context)
{
	(void)context;
}

static void put_greeting(struct script *script, struct ps_bytes *stream)
{
	struct ps_control_welcome welcome = {.membership = {.worker_count = 2,
	                                                    .worker_capacity = 4,
	                                                    .reader_capacity = 2,
	                                                    .server_count = 1,
	                                                    .host_capacity = 1,
	                                                    .lcores = 1}};
	struct ps_host host = {.endpoint_address = "address", .lcores = 1};
	struct ps_partition_map *map = calloc(1, ps_map_bytes(1));
	struct ps_bytes body = {0};
	uint8_t at = take(script);

	welcome.membership.replicas = 1 + take(script) % 2;
	ps_message_put(stream, &(struct ps_message){.type = PS_ACCEPTED,
	                                            .status = (int32_t)welcome.membership.replicas,
	                                            .number = 100 * SECOND});
	map->count = 1;
	ps_code_welcome(&(struct ps_codec){.out = &body}, &welcome);
	ps_code_map(&(struct ps_codec){.out = &body}, &map, 1);
	ps_message_put_body(stream, (struct ps_message){.type = PS_WELCOME}, &body);
	ps_code_host(&(struct ps_codec){.out = &body}, &host);
	ps_code_map(&(struct ps_codec){.out = &body}, &map, 1);
	free(map);
	ps_message_put_body(stream, (struct ps_message){.type = PS_MAP, .rank = 1}, &body);
	stream->data[at % stream->end] ^= take(script);
}

static void fuzz_member(struct script script)
{
	struct ps_member *member = ps_member_new(&(struct ps_plan){0}, NULL);
	struct ps_bytes stream = {0};

	ps_member_connected(member, 0);
	member->started = true;
	member->events = (struct ps_member_events){member,
	                                           ignore_failure,
	                                           check_presence,
	                                           .checkpoint_hold = hold,
	                                           .checkpoint_advance = advance,
	                                           .checkpoint_release = release};
	if (take(&script))
		put_greeting(&script, &stream);
	while (script.left) {
		struct ps_message message = take_message(&script);

		if (message.type)
			ps_message_put(&stream, &message);
		else
			ps_bytes_append(&stream, message.body, message.bytes);
	}
	ps_member_receive(member, stream.data, stream.end, 0);
	ps_member_tick(member, 0);
	ps_member_lose(member, 0, 0);
	/* Only the job's end, or the wait for a restarted scheduler, excuses a closed connection. */
	if (!member->ended && member->rejoin.phase == PS_IN_SESSION && !ps_member_status(member))
		abort();
	ps_member_close(member);
	ps_bytes_free(&stream);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct script script = {data, size};

	til_log_set_level(TIL_LOG_ERROR);
	uint8_t choice = take(&script) % 8;

	if (choice == 7)
		fuzz_member(script);
	else
		fuzz_scheduler(script, choice >= 4);
	return 0;
}
