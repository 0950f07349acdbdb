#include "tables.h"

#include "store/reduce.h"

#include <ftw.h>

char scratch[PATH_MAX];

void make_scratch(void)
{
	snprintf(scratch, sizeof(scratch), "%s/tillite-test-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
	cr_assert(mkdtemp(scratch));
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	(void)status, (void)kind, (void)place;
	return remove(path);
}

void remove_scratch(void)
{
	nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *in_scratch(const char *name)
{
	static char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", scratch, name);
	return path;
}

struct til_ps_optimizer rule_case(int index)
{
	struct til_ps_optimizer optimizer =
	        til_ps_optimizer_defaults(index <= TIL_PS_FTRL ? (enum til_ps_rule)index : TIL_PS_SGD, 0.05);

	optimizer.weight_decay = 0.02;
	optimizer.learning_rate_decay = 0.01;
	optimizer.initial_accumulator = 0.1;
	optimizer.l1 = 0.3;
	optimizer.l2 = 0.2;
	optimizer.momentum = index > TIL_PS_FTRL ? 0.9 : 0;
	optimizer.dampening = index == TIL_PS_FTRL + 1 ? 0.25 : 0;
	optimizer.nesterov = index == TIL_PS_FTRL + 2;
	return optimizer;
}

struct ps_table_spec spec_of(struct til_ps_table_options options)
{
	struct ps_table_spec spec;

	options.size = sizeof(options);
	options.name = options.name ? options.name : "table";
	expect_ok(ps_spec_from_options(&options, &spec));
	return spec;
}

struct ps_store *store_on(const struct ps_table_spec *spec, uint32_t shard, uint32_t shard_count)
{
	uint64_t unit = spec->options.row_length ? spec->options.row_length : 1;
	struct ps_store_place place = {
	        .shard = shard,
	        .shard_count = shard_count,
	        .range = ps_dense_range(spec->options.length, unit, 1, shard, shard_count),
	        .numa_node = 0,
	};
	struct ps_store *store;

	expect_ok(ps_store_create(spec, &place, &store));
	return store;
}

struct ps_store *store_of(struct til_ps_table_options options)
{
	struct ps_table_spec spec = spec_of(options);

	return store_on(&spec, 0, 1);
}

uint64_t next_random(uint64_t *state)
{
	return ps_hash_id(*state += UINT64_C(0x9e3779b97f4a7c15));
}

void fill_random(void *to, size_t count, enum til_ps_type type, uint64_t *state)
{
	size_t size = ps_type_size(type);

	for (char *at = to; count--; at += size) {
		uint64_t bits = next_random(state);
		double real = (double)(int64_t)bits * 0x1p-63;
		float narrow = (float)real;

		if (type == TIL_PS_INT32 || type == TIL_PS_INT64)
			memcpy(at, &bits, size);
		else if (type == TIL_PS_FLOAT64)
			memcpy(at, &real, size);
		else
			ps_narrow(at, &narrow, 1, type);
	}
}
