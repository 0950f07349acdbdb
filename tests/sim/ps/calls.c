/* Calls to custom handlers, and named tensors. */
#include "requests.h"

#include <stdlib.h>

enum {
	ECHO_LENT,
	ECHO_COPIED,
	HOLD,
	REFUSE,
	MOST_HELD = 1000
};

static struct ps_call *held[MOST_HELD];
static size_t held_count, loans_ended;

static void end_loan(void *context)
{
	(void)context;
	loans_ended++;
}

static void handle(void *context, struct til_ps_incoming *incoming)
{
	struct ps_call *call = (struct ps_call *)incoming;

	(void)context;
	if (call->service == HOLD)
		held[held_count++] = call;
	else if (call->service == REFUSE)
		ps_call_refuse(call, "not today");
	else
		ps_call_answer(call, &call->incoming.message, call->service == ECHO_LENT ? end_loan : NULL, NULL);
}

static struct sim_job *create_job(uint64_t seed, struct sim_faults faults)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){
	        .workers = 2, .servers = 1, .elastic = true, .sim = {seed, .faults = faults}});

	for (unsigned service = ECHO_LENT; service <= REFUSE; service++)
		cr_assert_eq(til_ps_handle(job->servers[0]->ps, service, TIL_PS_IN_LOOP, handle, NULL), 0);
	return job;
}

static struct til_ps_request *call(struct sim_job *job, unsigned service, const struct til_ps_message *message,
                                   struct til_ps_message *reply, const struct til_ps_how *how)
{
	struct til_ps_request *request = new_request(job, 0);

	return sim_job_submit(request, ps_prepare_call(request, 0, service, message, reply), how);
}

static struct til_ps_request *put(struct sim_job *job, const char *name, const void *data, size_t bytes)
{
	struct til_ps_request *request = new_request(job, 0);

	return sim_job_submit(request, ps_prepare_put(request, 1, name, data, bytes), NULL);
}

static struct til_ps_request *take(struct sim_job *job, const char *name, struct til_ps_part *tensor,
                                   const struct til_ps_how *how)
{
	struct til_ps_request *request = new_request(job, 1);

	return sim_job_submit(request, ps_prepare_take(request, 0, name, &tensor->data, &tensor->bytes), how);
}

Test(calls, parts_of_any_size_come_back_whole_in_the_callers_room_or_in_new_memory)
{
	static const size_t sizes[] = {0, 1, 7, 190, 193, 4033, 8127, 8129, 65537, 200001};
	static uint8_t source[200005], room[TIL_PS_MAX_PARTS][8192];

	for (size_t i = 0; i < sizeof(source); i++)
		source[i] = (uint8_t)(i * 31 + i / 251);
	SIM_FOR_EACH_SEED(seed, 100)
	{
		struct sim_job *job = create_job(seed, ROUGH_NETWORK);
		struct til_ps_message message, reply;

		for (int i = 0; i < TIL_PS_MAX_PARTS; i++) {
			size_t choices = seed % 2 ? COUNT_OF(sizes) : 3;

			message.parts[i] = (struct til_ps_part){source + i, sizes[sim_random(job->sim) % choices]};
			reply.parts[i] = (struct til_ps_part){room[i], sizeof(room[i])};
		}
		loans_ended = 0;
		expect_success(job, call(job, seed % 3 ? ECHO_LENT : ECHO_COPIED, &message, &reply, NULL));
		for (int i = 0; i < TIL_PS_MAX_PARTS; i++) {
			cr_assert_eq(reply.parts[i].bytes, message.parts[i].bytes);
			cr_assert_arr_eq(reply.parts[i].data, source + i, reply.parts[i].bytes);
			cr_assert_eq(reply.parts[i].data == room[i], reply.parts[i].bytes <= sizeof(room[i]));
			if (reply.parts[i].data != room[i])
				free(reply.parts[i].data);
		}
		sim_run_for(job->sim, SIM_S);
		cr_assert_eq(loans_ended, seed % 3 != 0, "lent memory is given back exactly once");
		sim_job_destroy(job);
	}
}

Test(calls, held_ones_use_up_no_window_and_may_be_answered_in_any_order)
{
	static struct til_ps_request *requests[MOST_HELD];
	static uint32_t numbers[MOST_HELD], answers[MOST_HELD];
	static struct til_ps_message replies[MOST_HELD];
	struct sim_job *job = create_job(1, ROUGH_NETWORK);

	for (uint32_t i = 0; i < MOST_HELD; i++) {
		numbers[i] = i;
		replies[i].parts[0] = (struct til_ps_part){&answers[i], 4};
		requests[i] = call(job, HOLD, &(struct til_ps_message){{{&numbers[i], 4}}}, &replies[i], NULL);
	}
	expect_success(job, call(job, ECHO_COPIED, NULL, NULL, NULL));
	cr_assert_eq(held_count, MOST_HELD);
	for (uint32_t i = MOST_HELD; i--;) {
		cr_assert_arr_eq(held[i]->incoming.message.parts[0].data, &i, 4, "calls arrive in order");
		ps_call_answer(held[i], &held[i]->incoming.message, NULL, NULL);
	}
	for (uint32_t i = 0; i < MOST_HELD; i++)
		expect_success(job, requests[i]);
	cr_expect_arr_eq(answers, numbers, sizeof(numbers));
	sim_job_destroy(job);
}

Test(calls, a_refusal_or_a_missed_deadline_fails_that_call_alone)
{
	struct sim_job *job = create_job(1, (struct sim_faults){0});
	char room[8] = "mine";
	struct til_ps_message reply = {{{room, sizeof(room)}}};

	expect_failure(job, call(job, REFUSE, NULL, NULL, NULL), -EREMOTEIO, "not today");
	expect_failure(job, call(job, HOLD, NULL, &reply, &(struct til_ps_how){.timeout_ns = SIM_MS}), -ETIMEDOUT,
	               "server 0 (pid 2 on host2) has not answered");
	ps_call_answer(held[0], &(struct til_ps_message){{{"late", 5}}}, NULL, NULL);
	expect_success(job, call(job, ECHO_COPIED, NULL, NULL, NULL));
	cr_expect_str_eq(room, "mine", "a late answer is dropped");
	sim_job_destroy(job);
}

Test(calls, a_suspension_extends_a_deadline_that_was_already_queued)
{
	struct sim_job *job = create_job(1, (struct sim_faults){0});
	struct til_ps_request *waiting = call(job, HOLD, NULL, NULL, &(struct til_ps_how){.timeout_ns = SIM_S});

	/* Another request's timeout puts this one in the heap. */
	expect_failure(job, call(job, HOLD, NULL, NULL, &(struct til_ps_how){.timeout_ns = SIM_MS}), -ETIMEDOUT,
	               "timed out");
	ps_worker_extend_deadlines(job->workers[0]->worker, 3 * SIM_S);
	sim_run_for(job->sim, 3 * SIM_S);
	expect_running(job, waiting);
	expect_failure(job, waiting, -ETIMEDOUT, "timed out after 1 s");
	ps_call_refuse(held[0], "too late");
	ps_call_refuse(held[1], "too late");
	sim_job_destroy(job);
}

Test(calls, one_that_was_given_up_does_not_make_the_jobs_end_an_error)
{
	struct sim_job *job = create_job(1, (struct sim_faults){0});

	expect_failure(job, call(job, HOLD, NULL, NULL, &(struct til_ps_how){.timeout_ns = SIM_MS}), -ETIMEDOUT,
	               "timed out");
	ps_shard_worker_gone(sim_job_shard(job, 0), 0, false);
	sim_run_for(job->sim, SIM_S);
	cr_expect_str_empty(job->workers[0]->failure);
	ps_call_refuse(held[0], "too late");
	sim_job_destroy(job);
}

Test(calls, one_whose_worker_has_died_can_still_be_answered)
{
	struct sim_job *job = create_job(1, (struct sim_faults){0});

	expect_running(job, call(job, HOLD, NULL, NULL, NULL));
	sim_job_remove_worker(job, 0, true);
	cr_expect_eq(ps_call_answer(held[0], NULL, end_loan, NULL), 0);
	cr_expect_eq(loans_ended, 1);
	sim_job_destroy(job);
}

Test(tensors, they_are_received_by_name_and_in_order_whichever_side_is_first)
{
	static char large[300000] = "large";
	struct sim_job *job = create_job(1, ROUGH_NETWORK);
	struct til_ps_part early, first, second;
	struct til_ps_request *waiting = take(job, "b", &early, NULL);

	expect_success(job, put(job, "a", large, sizeof(large)));
	expect_success(job, put(job, "a", NULL, 0));
	expect_running(job, waiting);
	expect_success(job, put(job, "b", "bee", 4));
	expect_success(job, put(job, "never taken", "x", 1));
	expect_success(job, waiting);
	expect_success(job, take(job, "a", &first, NULL));
	expect_success(job, take(job, "a", &second, NULL));
	cr_expect_str_eq(early.data, "bee");
	cr_assert_eq(first.bytes, sizeof(large));
	cr_expect_arr_eq(first.data, large, sizeof(large));
	cr_expect_eq(second.bytes, 0);
	sim_job_destroy(job);
	free(early.data);
	free(first.data);
}

Test(tensors, a_receive_that_timed_out_does_not_swallow_a_later_tensor)
{
	struct sim_job *job = create_job(1, (struct sim_faults){0});
	struct til_ps_request *waiting;
	struct til_ps_part tensor;

	expect_failure(job, take(job, "a", &tensor, &(struct til_ps_how){.timeout_ns = 5 * SIM_MS}), -ETIMEDOUT,
	               "worker 0 has sent no tensor \"a\"");
	expect_success(job, put(job, "a", "late", 5));
	waiting = take(job, "b", &tensor, NULL);
	sim_job_remove_worker(job, 0, false);
	expect_failure(job, waiting, -EPIPE, "no longer in the job");
	expect_success(job, take(job, "a", &tensor, NULL));
	cr_expect_str_eq(tensor.data, "late");
	sim_job_destroy(job);
	free(tensor.data);
}

Test(tensors, time_for_which_the_shard_is_suspended_does_not_count_against_a_receive)
{
	struct sim_job *job = create_job(1, (struct sim_faults){0});
	struct til_ps_part tensor;
	struct til_ps_request *waiting = take(job, "a", &tensor, &(struct til_ps_how){.timeout_ns = SIM_S});

	expect_running(job, waiting);
	sim_freeze(job->servers[0]->node, 2 * SIM_S);
	sim_run_for(job->sim, 2 * SIM_S);
	expect_running(job, waiting);
	sim_run_for(job->sim, SIM_S);
	cr_expect_eq(sim_job_wait(job, waiting, SIM_MS), -ETIMEDOUT, "the time awake still counts");
	sim_job_destroy(job);
}
