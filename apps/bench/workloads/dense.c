/* Large tensors: pushes of one, push-pulls of a model's, and a stream of pushes under urgent requests. */
#include "harness/machine.h"
#include "workloads/models.h"
#include "workloads/tensor.h"
#include "workloads/workloads.h"

#define PACKET_BYTES 4096
#define STREAM_DEPTH 2

static struct tensor tensors[MAX_TABLES];
static unsigned first_table, tensor_count;

unsigned one_table(struct til_ps_table_options *tables)
{
	tables[0] = summing_table(node.bench_case->size / sizeof(float));
	return 1;
}

static unsigned model_tables(struct til_ps_table_options *tables, unsigned (*describe)(uint64_t *lengths))
{
	uint64_t lengths[MAX_TABLES];
	unsigned count = describe(lengths);

	for (unsigned i = 0; i < count; i++)
		tables[i] = summing_table(lengths[i]);
	return count;
}

static unsigned resnet50_tables(struct til_ps_table_options *tables)
{
	return model_tables(tables, resnet50_lengths);
}

static unsigned vgg16_tables(struct til_ps_table_options *tables)
{
	return model_tables(tables, vgg16_lengths);
}

static unsigned mixed_tables(struct til_ps_table_options *tables)
{
	first_table = small_tables(tables);
	for (unsigned i = 0; i < STREAM_DEPTH; i++)
		one_table(tables + first_table + i);
	return first_table + STREAM_DEPTH;
}

void make_tensors(void)
{
	tensor_count = node.table_count - first_table;
	for (unsigned t = 0; t < tensor_count; t++)
		tensor_make(&tensors[t], first_table + t, t);
}

double push_gigabits(uint64_t duration_ns)
{
	struct tensor *tensor = &tensors[0];
	uint64_t began = til_clock_ns(), before = tensor->pushes, elapsed;

	do {
		request_call(tensor_request(tensor, TIL_PS_PUSH));
		elapsed = til_clock_ns() - began;
	} while (elapsed < duration_ns && tensor->pushes < EXACT_PUSHES);

	double bits = 32.0 * tensor->length * (tensor->pushes - before);

	tensor_check_pushes(tensor);
	return bits / elapsed;
}

static void measure_pushes(uint64_t duration_ns)
{
	node_metric("Gbit/s", "Gbit/s", push_gigabits(duration_ns));
}

static void measure_cost(uint64_t duration_ns)
{
	double gigabits = push_gigabits(duration_ns), per_byte = machine_cycles_per_ns() * 8 / gigabits;

	node_metric("cycles/packet", "cycles", per_byte * PACKET_BYTES);
	node_metric("cycles/byte", "cycles", per_byte);
	node_metric("estimate-for-100G", "cores", 100 / gigabits);
	node_metric("estimate-for-400G", "cores", 400 / gigabits);
}

/* Like a backward pass, it starts the last layer first. Checking is not timed. */
static void measure_model(uint64_t duration_ns)
{
	uint64_t elapsed = 0;
	double bits = 0;

	do {
		uint64_t began = til_clock_ns();

		for (unsigned t = tensor_count; t--;)
			request_start(tensor_request(&tensors[t], TIL_PS_PUSH_PULL));
		for (unsigned t = tensor_count; t--;)
			request_wait(&tensors[t].request);
		elapsed += til_clock_ns() - began;
		for (unsigned t = 0; t < tensor_count; t++) {
			tensor_check(&tensors[t]);
			bits += 32.0 * tensors[t].length;
		}
	} while (elapsed < duration_ns);
	node_metric("Gbit/s", "Gbit/s", bits / elapsed);
}

static bool keep_streaming(void)
{
	for (struct tensor *tensor = tensors; tensor < tensors + STREAM_DEPTH; tensor++)
		if (request_is_done(&tensor->request))
			request_start(tensor_request(tensor, TIL_PS_PUSH));
	return true;
}

static void measure_mixed(uint64_t duration_ns)
{
	uint64_t began = til_clock_ns(), pushes = 0;

	for (struct tensor *tensor = tensors; tensor < tensors + STREAM_DEPTH; tensor++) {
		pushes -= tensor->pushes;
		request_start(tensor_request(tensor, TIL_PS_PUSH));
	}

	const struct til_histogram *times = small_open_loop(duration_ns, keep_streaming);

	for (struct tensor *tensor = tensors; tensor < tensors + STREAM_DEPTH; tensor++) {
		request_wait(&tensor->request);
		pushes += tensor->pushes;
	}

	double gigabits = 32.0 * tensors[0].length * pushes / (til_clock_ns() - began);

	for (struct tensor *tensor = tensors; tensor < tensors + STREAM_DEPTH; tensor++)
		tensor_check_pushes(tensor);
	node_quantile("p99", times, 0.99);
	node_quantile("p50", times, 0.5);
	node_quantile("p99.9", times, 0.999);
	node_share_times(times);
	node_metric("Gbit/s", "Gbit/s", gigabits);
}

const struct workload push_workload = {one_table, make_tensors, measure_pushes};
const struct workload byte_cost_workload = {one_table, make_tensors, measure_cost};
const struct workload resnet50_workload = {resnet50_tables, make_tensors, measure_model};
const struct workload vgg16_workload = {vgg16_tables, make_tensors, measure_model};
const struct workload mixed_workload = {mixed_tables, make_tensors, measure_mixed, .uses_urgent = true};
