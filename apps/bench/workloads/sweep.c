#include "workloads/sweep.h"

#define IN_FLIGHT 2
#define AN_HOUR_NS (3600000 * MILLISECOND)
/* The machine counts as settled after QUIET_NS without a stall of STALL_NS. */
#define STALL_NS MILLISECOND
#define QUIET_NS (3000 * MILLISECOND)
#define LONGEST_SETTLING_NS (35000 * MILLISECOND)

static struct batch batches[IN_FLIGHT];

static struct sweep {
	unsigned table;
	unsigned pushes; /* To each row, once this sweep has ended. */
	float moved;     /* How far Adagrad has then taken it. */
	uint64_t next, end;
} sweep;

void sweep_begin(unsigned table)
{
	if (table != sweep.table)
		sweep = (struct sweep){table};
	sweep.moved -= LEARNING_RATE / sqrtf(++sweep.pushes);
	sweep.next = 0;
	sweep.end = row_count();
	for (struct batch *batch = batches; batch < batches + IN_FLIGHT; batch++)
		set_gradients(batch, 1);
}

void sweep_limit(uint64_t end)
{
	sweep.end = end;
}

bool sweep_continue(void)
{
	bool busy = false;

	for (struct batch *batch = batches; batch < batches + IN_FLIGHT; batch++) {
		if (batch->request.id_count && !request_is_done(&batch->request)) {
			busy = true;
			continue;
		}
		for (size_t i = 0; i < batch->request.id_count; i++)
			check_row(batch->pulled[i], sweep.moved);
		if (batch_request(batch, sweep.table, TIL_PS_PUSH_PULL, name_rows(batch, &sweep.next, sweep.end))
		            ->id_count) {
			request_start(&batch->request);
			busy = true;
		}
	}
	return busy;
}

const struct til_histogram *sweep_run(bool (*meanwhile)(void))
{
	return small_open_loop(AN_HOUR_NS, meanwhile);
}

void let_machine_settle(void)
{
	uint64_t began = til_clock_ns(), stalled = began;

	for (uint64_t now = began; !node.is_short && now - stalled < QUIET_NS && now - began < LONGEST_SETTLING_NS;) {
		uint64_t before = now;

		now = til_clock_ns();
		if (now - before > STALL_NS)
			stalled = now;
	}
}
