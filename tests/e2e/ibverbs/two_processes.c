/* Scenarios with a peer in a forked child, which opens the device after its parent has. */
#include "end.h"

#include <sched.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum {
	WORDS = MEMORY_SIZE / sizeof(uint64_t),
	ROUNDS = 20
};

static int channel;

static void meet(void)
{
	char byte = 0;

	check(write(channel, &byte, 1) == 1 && read(channel, &byte, 1) == 1);
}

static pid_t fork_and_connect(struct end *end)
{
	struct end_address peer;
	int ends[2];

	*end = end_open(false);
	check(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	pid_t child = fork();

	check(child >= 0);
	channel = ends[!child];
	close(ends[!!child]);
	if (!child) {
		check(!ibv_destroy_qp(end->qp));
		*end = end_open(false);
	}
	check(write(channel, &end->own, sizeof(peer)) == sizeof(peer) &&
	      read(channel, &peer, sizeof(peer)) == sizeof(peer));
	end_connect(end, &peer);
	meet();
	return child;
}

static void reap(pid_t child)
{
	int status;

	check(waitpid(child, &status, 0) == child && !status);
}

static void write_words(struct end *end, size_t count, uint64_t value)
{
	for (size_t i = 0; i < count; i++)
		end->memory[i] = value;
	end_post(end, IBV_WR_RDMA_WRITE, (uint32_t)(count * sizeof(value)), IBV_SEND_SIGNALED);
	end_await(end, IBV_WC_SUCCESS);
}

/* The target makes no call to libibverbs once it has polled: first it spins on memory, then it blocks on a socket. */
void serve_busy_targets(void)
{
	struct end end;
	pid_t child = fork_and_connect(&end);

	for (uint64_t round = 1; round <= ROUNDS; round++) {
		if (child) {
			write_words(&end, WORDS, round);
		} else {
			check(!ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0}));
			while (__atomic_load_n(&end.memory[WORDS - 1], __ATOMIC_ACQUIRE) != round)
				;
			for (size_t i = WORDS; i--;)
				check(end.memory[i] == round);
		}
		meet();
	}
	if (child) {
		end_post(&end, IBV_WR_ATOMIC_FETCH_AND_ADD, sizeof(uint64_t), IBV_SEND_SIGNALED);
		end_await(&end, IBV_WC_SUCCESS);
		memset(end.memory, 0, MEMORY_SIZE);
		end_post(&end, IBV_WR_RDMA_READ, MEMORY_SIZE, IBV_SEND_SIGNALED);
		end_await(&end, IBV_WC_SUCCESS);
		check(end.memory[0] == ROUNDS + 1 && end.memory[WORDS - 1] == ROUNDS);
	}
	meet();
	if (child)
		reap(child);
}

/* As in ib_write_lat, after which the last WRITE gets its completion although no answer comes. */
void trade_writes(void)
{
	struct end end;
	pid_t child = fork_and_connect(&end);
	uint64_t last = 10 * ROUNDS + !!child;

	for (uint64_t turn = child ? 1 : 2; turn <= last; turn += 2) {
		while (__atomic_load_n(end.memory, __ATOMIC_ACQUIRE) != turn - 1)
			sched_yield();
		end.memory[0] = turn;
		end_post(&end, IBV_WR_RDMA_WRITE, sizeof(turn), IBV_SEND_SIGNALED | IBV_SEND_INLINE);
		end_await(&end, IBV_WC_SUCCESS);
	}
	meet();
	if (child)
		reap(child);
}

/* As on a card, an idle queue pair notices nothing. The next request fails, and flushes the receives. */
void outlive_peer(void)
{
	struct end end;
	struct ibv_qp_attr attributes;
	pid_t child = fork_and_connect(&end);

	if (!child)
		for (;;)
			pause();
	end_post_receive(&end);
	write_words(&end, 1, 1);
	check(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
	check(!ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0}));
	end_post(&end, IBV_WR_RDMA_WRITE, 8, 0);
	end_await(&end, IBV_WC_RETRY_EXC_ERR);
	end_await(&end, IBV_WC_WR_FLUSH_ERR);
	check(!ibv_query_qp(end.qp, &attributes, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
	check(attributes.qp_state == IBV_QPS_ERR);
}
