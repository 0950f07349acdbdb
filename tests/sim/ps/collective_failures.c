/* Members that disagree, leave, die or are late, both within a host and between hosts; and messages within a group. */
#include "requests.h"

#include <stdlib.h>

enum {
	WORKERS = 4,
	LENGTH = 300001
};

#define CALL(...) ((struct ps_collective_arguments){__VA_ARGS__})

static const uint32_t placements[][WORKERS] = {{0, 0, 0, 0}, {1, 1, 1, 1}, {1, 1, 2, 2}, {1, 2, 1, 0}};

/* Without servers, a worker's death fails the job. */
static struct sim_job *create_job_with(uint32_t servers, uint64_t seed)
{
	return sim_job_create(&(struct sim_job_options){WORKERS, servers, .elastic = servers,
	                                                .hosts = placements[seed % COUNT_OF(placements)],
	                                                .sim.seed = seed});
}

static struct sim_job *create_job(uint64_t seed)
{
	return create_job_with(0, seed);
}

static void set_up(struct sim_job *job)
{
	struct til_ps_request *requests[WORKERS];

	for (uint32_t rank = 0; rank < WORKERS; rank++)
		requests[rank] = start_collective(job, rank, NULL, CALL(PS_GROUP_BARRIER), NULL);
	for (uint32_t rank = 0; rank < WORKERS; rank++)
		expect_success(job, requests[rank]);
}

static bool some_worker_has_failed(void *job)
{
	for (uint32_t rank = 0; rank < WORKERS; rank++)
		if (*((struct sim_job *)job)->workers[rank]->failure)
			return true;
	return false;
}

static void expect_job_to_fail(struct sim_job *job, const char *one, const char *other)
{
	cr_assert(sim_run_until(job->sim, some_worker_has_failed, job, SIM_S), "nobody has noticed %s", other);
	sim_run_for(job->sim, SIM_MS);
	for (uint32_t rank = 0; rank < WORKERS; rank++) {
		const char *why = job->workers[rank]->failure;

		cr_assert(strstr(why, one) && strstr(why, other), "\"%s\" lacks \"%s\" or \"%s\"", why, one, other);
	}
	sim_job_destroy(job);
}

Test(collective_failures, any_two_different_calls_get_an_error_that_names_both)
{
	static char values[WORKERS * 40000], results[WORKERS][WORKERS * 40000];
	static const size_t sizes[WORKERS] = {8, 8, 8, 8};
	const struct {
		struct ps_collective_arguments call;
		const char *words;
	} calls[] = {
	        {{PS_ALLREDUCE, .count = 4}, "an allreduce (sum) of 4 float32 on"},
	        {{PS_ALLREDUCE, .count = 40000}, "an allreduce (sum) of 40000 float32 on"},
	        {{PS_ALLREDUCE, .count = 0}, "an allreduce (sum) of 0 float32 on"},
	        {{PS_ALLREDUCE, .count = 4, TIL_PS_FLOAT32_AS_BFLOAT16}, "4 float32 sent as bfloat16"},
	        {{PS_REDUCE_SCATTER, .count = 1, TIL_PS_INT8, TIL_PS_REDUCE_BOR}, "a reduce-scatter (bor) of 4 int8"},
	        {{PS_BROADCAST, .count = 16, .root = 1}, "a broadcast of 16 bytes from worker 1"},
	        {{PS_BROADCAST, .count = 16, .root = 3}, "a broadcast of 16 bytes from worker 3"},
	        {{PS_ALLGATHER, .count = 1}, "an allgather of 4 bytes in all"},
	        {{PS_GATHER, .count = 4}, "a gather of 16 bytes in all to worker 0"},
	        {{PS_ALLTOALL, .send_bytes = sizes, sizes}, "an all-to-all on"},
	        {{PS_GROUP_BARRIER}, "a barrier"},
	};

	SIM_FOR_EACH_SEED(seed, 4 * COUNT_OF(calls))
	{
		struct sim_job *job = create_job(seed);
		size_t usual = seed / 4 % COUNT_OF(calls);
		size_t odd = (usual + 1 + sim_random(job->sim) % (COUNT_OF(calls) - 1)) % COUNT_OF(calls);
		uint32_t odd_ranks = 1 + (uint32_t)(sim_random(job->sim) % 14);

		if (sim_random(job->sim) % 2)
			set_up(job);
		for (uint32_t rank = 0; rank < WORKERS; rank++) {
			struct ps_collective_arguments call = calls[odd_ranks >> rank & 1 ? odd : usual].call;

			call.values = values;
			call.result = results[rank];
			start_collective(job, rank, NULL, call, NULL);
		}
		expect_job_to_fail(job, calls[usual].words, calls[odd].words);
	}
}

Test(collective_failures, a_part_of_an_alltoall_must_have_the_size_that_its_receiver_expects)
{
	SIM_FOR_EACH_SEED(seed, 4)
	{
		static const size_t sizes[] = {8, 8, 8, 8}, without_one[] = {8, 0, 8, 8};
		struct sim_job *job = create_job(seed);
		char values[32] = "", results[WORKERS][32];

		for (uint32_t rank = 0; rank < WORKERS; rank++)
			start_collective(job, rank, NULL,
			                 CALL(PS_ALLTOALL, values, results[rank],
			                      .send_bytes = rank ? sizes : without_one, sizes),
			                 NULL);
		expect_job_to_fail(job, "part of 0 bytes from worker 0 on worker 0",
		                   "part of 8 bytes from worker 0 on worker 1");
	}
}

Test(collective_failures, one_that_a_leaver_never_joined_fails_on_all_and_so_do_later_ones)
{
	SIM_FOR_EACH_SEED(seed, 32)
	{
		struct sim_job *job = create_job(seed);
		uint32_t leaver = (uint32_t)(seed / 4 % WORKERS);
		struct til_ps_request *requests[WORKERS];
		float values[WORKERS] = {0};
		char words[32];

		if (seed / 16 % 2)
			set_up(job);
		for (uint32_t rank = 0; rank < WORKERS; rank++)
			if (rank != leaver)
				requests[rank] = start_collective(
				        job, rank, NULL, CALL(PS_ALLREDUCE, &values[rank], &values[rank], 1), NULL);
		expect_running(job, requests[!leaver]);
		sim_job_remove_worker(job, leaver, false);
		snprintf(words, sizeof(words), "worker %u has left", leaver);
		for (uint32_t rank = 0; rank < WORKERS; rank++) {
			if (rank == leaver)
				continue;
			expect_failure(job, requests[rank], -EPIPE, words);
			expect_failure(job, start_collective(job, rank, NULL, CALL(PS_GROUP_BARRIER), NULL), -EPIPE,
			               words);
		}
		sim_job_destroy(job);
	}
}

struct large {
	struct sim_job *job;
	int32_t *values[WORKERS];
	int32_t *results[WORKERS];
	struct til_ps_request *requests[WORKERS];
	bool sums;
};

/* An allreduce, or an all-to-all. */
static struct large start_large(uint32_t servers, uint64_t seed)
{
	static const size_t part = LENGTH / WORKERS * sizeof(int32_t), sizes[] = {part, part, part, part};
	struct large large = {create_job_with(servers, seed), .sums = seed / 4 % 2};

	set_up(large.job);
	for (uint32_t rank = 0; rank < WORKERS; rank++) {
		large.values[rank] = malloc(LENGTH * sizeof(int32_t));
		large.results[rank] = calloc(LENGTH, sizeof(int32_t));
		for (size_t i = 0; i < LENGTH; i++)
			large.values[rank][i] = 1 << rank;
		large.requests[rank] = start_collective(
		        large.job, rank, NULL,
		        large.sums ? CALL(PS_ALLREDUCE, large.values[rank], large.results[rank], LENGTH, TIL_PS_INT32)
		                   : CALL(PS_ALLTOALL, large.values[rank], large.results[rank], .send_bytes = sizes,
		                          sizes),
		        NULL);
	}
	return large;
}

static int finish_large(struct large *large, uint32_t rank)
{
	int status = sim_job_wait(large->job, large->requests[rank], SIM_S);

	for (size_t i = 0; !status && i < LENGTH - 1; i++)
		if (large->results[rank][i] != (large->sums ? 15 : 1 << i / (LENGTH / WORKERS)))
			cr_assert_fail("worker %u has %d at %zu", rank, large->results[rank][i], i);
	free(large->values[rank]);
	free(large->results[rank]);
	return status;
}

Test(collective_failures, a_member_that_leaves_as_soon_as_it_has_finished_fails_nobody)
{
	SIM_FOR_EACH_SEED(seed, 32)
	{
		struct large large = start_large(0, seed);

		for (uint32_t i = 0; i < WORKERS; i++) {
			uint32_t rank = (uint32_t)(seed / 8 + i) % WORKERS;

			cr_assert_eq(finish_large(&large, rank), 0, "%s", til_last_error());
			sim_job_remove_worker(large.job, rank, false);
		}
		sim_job_destroy(large.job);
	}
}

Test(collective_failures, a_death_at_any_moment_gives_an_error_or_the_right_result)
{
	unsigned failures = 0, runs = 0;

	SIM_FOR_EACH_SEED(seed, 128)
	{
		uint32_t servers = seed / 64 % 2 ? 0 : WORKERS;
		struct large large = start_large(servers, seed);
		uint32_t victim = (uint32_t)(sim_random(large.job->sim) % WORKERS);

		sim_run_for(large.job->sim, sim_random(large.job->sim) % (UINT64_C(1) << seed / 8 % 8 * 5 / 2));
		sim_job_remove_worker(large.job, victim, true);
		free(large.values[victim]);
		free(large.results[victim]);
		for (uint32_t rank = 0; rank < WORKERS; rank++) {
			int status = rank == victim ? 0 : finish_large(&large, rank);

			cr_assert(!status || (status == (servers ? -EPIPE : -ECONNABORTED) &&
			                      strstr(til_last_error(), "died")),
			          "%d: %s", status, til_last_error());
			failures += status != 0;
		}
		runs++;
		sim_job_destroy(large.job);
	}
	cr_expect(failures || runs == 1, "no worker died in time");
}

Test(collective_failures, a_group_goes_on_when_a_worker_outside_it_is_lost)
{
	SIM_FOR_EACH_SEED(seed, 4)
	{
		struct sim_job *job = create_job_with(WORKERS, seed);
		struct til_ps_request *requests[3];
		int32_t values[3] = {1, 2, 4};

		for (uint32_t rank = 0; rank < 3; rank++) {
			struct til_ps_group *group;

			cr_assert_eq(ps_group_open(job->workers[rank]->worker, (int[]){2, 0, 1}, 3, "three", &group),
			             0);
			requests[rank] = start_collective(
			        job, rank, group, CALL(PS_ALLREDUCE, &values[rank], &values[rank], 1, TIL_PS_INT32),
			        NULL);
			sim_run_for(job->sim, SIM_MS);
			if (rank == 1)
				sim_job_remove_worker(job, 3, true);
		}
		for (uint32_t rank = 0; rank < 3; rank++) {
			expect_success(job, requests[rank]);
			cr_expect_eq(values[rank], 7);
		}
		sim_job_destroy(job);
	}
}

Test(collective_failures, a_small_one_that_times_out_goes_on_without_the_callers_memory)
{
	SIM_FOR_EACH_SEED(seed, 8)
	{
		struct sim_job *job = create_job(seed);
		int32_t *early = malloc(sizeof(*early)), values[WORKERS] = {0, 2, 4, 8};
		struct til_ps_request *requests[WORKERS];

		if (seed / 4 % 2)
			set_up(job);
		*early = 1;
		requests[0] = start_collective(job, 0, NULL, CALL(PS_ALLREDUCE, early, early, 1, TIL_PS_INT32),
		                               &(struct til_ps_how){.timeout_ns = 20 * SIM_S});
		expect_failure(job, requests[0], -ETIMEDOUT, "waits for worker");
		*early = 100;
		free(early);
		for (uint32_t rank = 1; rank < WORKERS; rank++)
			requests[rank] = start_collective(
			        job, rank, NULL, CALL(PS_ALLREDUCE, &values[rank], &values[rank], 1, TIL_PS_INT32),
			        NULL);
		for (uint32_t rank = 1; rank < WORKERS; rank++) {
			expect_success(job, requests[rank]);
			cr_expect_eq(values[rank], 15);
		}
		set_up(job);
		sim_job_destroy(job);
	}
}

struct mail {
	struct sim_job *job;
	struct til_ps_group *groups[3];
};

/* Member i is worker 2 - i. */
static struct mail open_mail(void)
{
	struct mail mail = {create_job(0)};

	for (int rank = 0; rank < 3; rank++)
		cr_assert_eq(ps_group_open(mail.job->workers[2 - rank]->worker, (int[]){2, 1, 0}, 3, NULL,
		                           &mail.groups[rank]),
		             0);
	return mail;
}

static void send_to_first(struct mail *mail, int from, int tag, int32_t value)
{
	struct til_ps_request *request = new_request(mail->job, (uint32_t)(2 - from));

	expect_success(
	        mail->job,
	        sim_job_submit(request, ps_prepare_group_send(request, mail->groups[from], 0, tag, &value, 4), NULL));
}

static struct til_ps_request *receive(struct mail *mail, int from, int tag, int32_t *value, size_t bytes, int *sender)
{
	struct til_ps_request *request = new_request(mail->job, 2);

	return sim_job_submit(
	        request, ps_prepare_group_receive(request, mail->groups[0], from, tag, value, bytes, sender), NULL);
}

Test(group_messages, receives_match_by_tag_and_sender_in_the_order_started)
{
	struct mail mail = open_mail();
	int32_t values[4];
	int senders[4];
	struct til_ps_request *any = receive(&mail, TIL_PS_ANYONE, 7, &values[0], 4, &senders[0]);
	struct til_ps_request *named = receive(&mail, 2, 7, &values[1], 4, &senders[1]);

	send_to_first(&mail, 1, 8, 18);
	expect_running(mail.job, any);
	send_to_first(&mail, 2, 7, 270);
	send_to_first(&mail, 1, 7, 17);
	expect_success(mail.job, any);
	expect_running(mail.job, named);
	send_to_first(&mail, 2, 7, 271);
	expect_success(mail.job, named);
	expect_success(mail.job, receive(&mail, TIL_PS_ANYONE, 7, &values[2], 4, &senders[2]));
	expect_success(mail.job, receive(&mail, 1, 8, &values[3], 4, &senders[3]));
	cr_expect_arr_eq(values, ((int32_t[]){270, 271, 17, 18}), sizeof(values));
	cr_expect_arr_eq(senders, ((int[]){2, 2, 1, 1}), sizeof(senders));
	send_to_first(&mail, 1, 9, 0);
	expect_failure(mail.job, receive(&mail, 1, 9, values, 2, NULL), -EMSGSIZE, "worker 1 sent 4 bytes with tag 9");
	sim_job_destroy(mail.job);
}

Test(group_messages, a_receive_from_anyone_fails_once_no_other_member_is_left)
{
	struct mail mail = open_mail();
	int32_t value;
	struct til_ps_request *any = receive(&mail, TIL_PS_ANYONE, 0, &value, 4, NULL);

	sim_job_remove_worker(mail.job, 0, false);
	send_to_first(&mail, 1, 5, 15);
	expect_running(mail.job, any);
	sim_job_remove_worker(mail.job, 1, false);
	expect_failure(mail.job, any, -EPIPE, "no longer in the job");
	expect_success(mail.job, receive(&mail, TIL_PS_ANYONE, 5, &value, 4, NULL));
	cr_expect_eq(value, 15, "what was sent before is still received");
	expect_failure(mail.job, receive(&mail, TIL_PS_ANYONE, 5, &value, 4, NULL), -EPIPE, "no longer in the job");
	sim_job_destroy(mail.job);
}
