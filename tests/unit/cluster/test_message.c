#include "cluster/scheduler/internal.h"
#include "rig.h"

#include <stdlib.h>

Test(message, is_whole_only_with_its_last_byte)
{
	struct ps_bytes frame = {0}, in = {0};
	struct ps_message got;

	ps_message_put_text(&frame, (struct ps_message){PS_REPLY, 7, -EPIPE, 2, 3, UINT64_MAX}, "two\nlines");
	for (size_t at = 0; at < frame.end; at++) {
		cr_assert_eq(ps_message_peek(&in, 100, &got), 0, "whole after %zu bytes", at);
		ps_bytes_append(&in, frame.data + at, 1);
	}
	cr_assert_eq(ps_message_peek(&in, 100, &got), 1);
	cr_expect(got.id == 7 && got.status == -EPIPE && got.role == 2 && got.rank == 3 && got.number == UINT64_MAX);
	cr_expect_str_eq(ps_message_text(&got, (char[32]){0}, 32), "two lines", "a peer cannot forge a log line");
	cr_expect_eq(ps_message_peek(&in, 8, &got), -EPROTO, "a body over the limit is refused");
	ps_bytes_free(&frame);
	ps_bytes_free(&in);
}

Test(message, the_greeting_header_keeps_its_layout_across_releases)
{
	static const uint8_t expected[PS_HEADER_BYTES] = {[4] = 1, [8] = 'T', 'I', 'L', 'C', [24] = 1};
	struct ps_bytes frame = {0};

	ps_message_put(&frame, &(struct ps_message){.type = PS_HELLO, .id = PS_CONTROL_MAGIC, .number = 1});
	cr_assert_eq(frame.end, sizeof(expected));
	cr_expect_arr_eq(frame.data, expected, sizeof(expected));
	cr_expect_eq(PS_REFUSED, 2);
	ps_bytes_free(&frame);
}

Test(message, a_spec_arrives_whole_and_a_cut_one_is_refused)
{
	struct til_ps_table_options options = {sizeof(options),
	                                       "embedding",
	                                       0,
	                                       16,
	                                       TIL_PS_BFLOAT16,
	                                       TIL_PS_STALE,
	                                       3,
	                                       TIL_PS_EVICT,
	                                       TIL_PS_NORMAL,
	                                       0.5,
	                                       0.25,
	                                       42,
	                                       1 << 30,
	                                       {TIL_PS_SGD, true, 0.1, 0.9, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1, 2}};
	struct ps_table_spec sent = {.name = "embedding", .options = options}, got;
	struct ps_bytes body = {0};

	ps_code_spec(&(struct ps_codec){.out = &body}, &sent);
	for (size_t bytes = 0; bytes < body.end; bytes++)
		cr_assert_not(ps_code_spec(&(struct ps_codec){.next = body.data, .left = bytes}, &got));
	cr_assert(ps_code_spec(&(struct ps_codec){.next = body.data, .left = body.end}, &got));
	cr_expect_eq(ps_spec_compare(&sent, "the sender", &got, "the receiver"), 0, "%s", til_last_error());
	ps_bytes_free(&body);
}

static bool arrives(struct ps_partition shard)
{
	struct ps_partition_map *sent = calloc(1, ps_map_bytes(1)), *got;
	struct ps_bytes body = {0};

	sent->count = 1;
	sent->shards[0] = shard;
	ps_code_map(&(struct ps_codec){.out = &body}, &sent, 3);
	bool is_good = ps_code_map(&(struct ps_codec){.next = body.data, .left = body.end}, &got, 3);

	ps_bytes_free(&body);
	free(sent);
	free(got);
	return is_good;
}

Test(message, a_map_with_an_impossible_place_or_move_is_refused)
{
	const struct ps_partition good = {{0, 1}, {1, 0}, 1, 1, PS_BACKUP_CURRENT, {2, 0}, 2, PS_BACKUP_COPYING};
	struct ps_partition bad[] = {good, good, good, good, good, good};

	bad[0].primary.host = 3;
	bad[1].backup.lcore = 4096;
	bad[2].backup.host = 0;
	bad[3].successor.host = 1;
	bad[4].backup_state = PS_BACKUP_COPYING;
	bad[5].is_handing_over = true;
	cr_expect(arrives(good));
	for (int i = 0; i < 6; i++)
		cr_expect_not(arrives(bad[i]), "case %d", i);
}

Test(message, a_queue_that_never_empties_stays_small)
{
	struct ps_bytes queue = {0};
	char block[100] = {0};

	ps_bytes_append(&queue, block, 1);
	for (int i = 0; i < 100000; i++) {
		ps_bytes_append(&queue, block, sizeof(block));
		ps_bytes_consume(&queue, sizeof(block));
	}
	cr_expect_lt(queue.capacity, 1000);
	ps_bytes_free(&queue);
}

Test(rank_list, names_runs_and_counts_the_rest)
{
	bool some[10] = {[1] = true, [3] = true, true, true, [8] = true, true}, odd[100] = {0};
	struct ps_rank_list list = {""}, long_list = {""};

	ps_rank_list_add(&list, "worker", some, 10);
	ps_rank_list_add(&list, "server", some, 2);
	cr_expect_str_eq(list.text, "workers 1, 3-5, 8, 9 and server 1");
	for (int rank = 1; rank < 100; rank += 2)
		odd[rank] = true;
	ps_rank_list_add(&long_list, "worker", odd, 100);
	cr_expect_str_eq(long_list.text, "workers 1, 3, 5, 7, 9, 11 and 44 more");
}
