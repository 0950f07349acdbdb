/* The stack's timers, tables and frame queues, each against a plain model. */
#include "core/core.h"
#include <criterion/criterion.h>
#include <errno.h>

struct alarm {
	struct til_timer timer;
	uint64_t wanted_ns; /* TIL_NEVER while it should not fire. */
	uint64_t *latest_ns;
	unsigned *wrong;
};

static void ring(struct til_timer *timer)
{
	struct alarm *alarm = til_container_of(timer, struct alarm, timer);

	*alarm->wrong += alarm->wanted_ns != timer->due_ns || timer->due_ns < *alarm->latest_ns;
	*alarm->latest_ns = timer->due_ns;
	alarm->wanted_ns = TIL_NEVER;
}

Test(timers, fire_once_each_and_in_order_however_they_are_moved_and_cancelled)
{
	enum {
		ALARMS = 200
	};
	struct alarm alarms[ALARMS];
	struct til_timers timers = {0};
	uint64_t random_state = 1, latest_ns = 0;
	unsigned wrong = 0;

	for (unsigned i = 0; i < ALARMS; i++)
		alarms[i] = (struct alarm){{ring}, TIL_NEVER, &latest_ns, &wrong};
	for (uint64_t now_ns = 0; now_ns < 20000; now_ns++) {
		struct alarm *alarm = &alarms[til_random(&random_state) % ALARMS];
		uint64_t earliest_ns = TIL_NEVER;

		alarm->wanted_ns = til_random(&random_state) % 4 ? now_ns + til_random(&random_state) % 500 : TIL_NEVER;
		if (alarm->wanted_ns == TIL_NEVER)
			til_timer_cancel(&timers, &alarm->timer);
		else
			til_timer_set(&timers, &alarm->timer, alarm->wanted_ns);
		til_timers_run(&timers, now_ns);
		for (unsigned i = 0; i < ALARMS; i++)
			earliest_ns = til_min(earliest_ns, alarms[i].wanted_ns);
		wrong += earliest_ns <= now_ns || til_timers_next(&timers) != earliest_ns;
	}
	cr_expect_eq(wrong, 0);
	cr_expect_gt(latest_ns, 19000);
}

Test(tables, keep_their_keys_as_they_grow_and_refuse_to_fill)
{
	enum {
		KEY_BITS = 10,
		MOST = 1 << (KEY_BITS - 1)
	};
	uint32_t keys[MOST + 1];
	uint64_t random_state = 1;
	struct til_table table;
	unsigned wrong = 0;

	cr_assert_eq(til_table_init(&table, KEY_BITS), 0);
	for (unsigned i = 0; i < MOST; i++)
		wrong += til_table_insert(&table, &keys[i], &random_state, &keys[i]) != 0;
	cr_expect_eq(til_table_insert(&table, keys, &random_state, &keys[MOST]), -ENOSPC);
	for (unsigned i = 0; i < MOST; i += 2)
		til_table_remove(&table, keys[i]);
	for (unsigned i = 0; i < MOST; i++)
		wrong += til_table_find(&table, keys[i]) != (i % 2 ? &keys[i] : NULL);
	cr_expect_eq(wrong, 0);
	cr_expect_null(til_table_find(&table, 0), "zero is never a key");
	cr_expect_null(til_table_find(&table, keys[1] | 1u << KEY_BITS), "every bit of a key counts");
	til_table_free(&table);
}

Test(frame_queues, keep_records_in_order_up_to_a_limit)
{
	struct til_frame_queue queue = {0};
	const struct til_queued *oldest;
	struct til_queued *newest;
	uint32_t pushed = 0, popped = 0, wrong = 0;

	while ((newest = til_frame_queue_push(&queue, 1 + pushed % 4000))) {
		memset(newest->data, (int)pushed, newest->length);
		newest->tag = pushed++;
		if (pushed % 3 == 0)
			wrong += til_frame_queue_pop(&queue)->tag != popped++;
	}
	cr_expect(til_frame_queue_bytes(&queue) > 4000000 && til_frame_queue_bytes(&queue) <= 4 << 20);
	for (; (oldest = til_frame_queue_pop(&queue)); popped++)
		wrong += oldest->tag != popped || oldest->data[popped % 4000] != (uint8_t)popped;
	cr_expect(!wrong && popped == pushed);
	til_frame_queue_free(&queue);
}
