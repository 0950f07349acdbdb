#include "cluster.h"

#include <sys/stat.h>
#include <unistd.h>

TestSuite(restore, .init = make_scratch, .fini = remove_scratch);

static void run_steps(struct cluster *cluster, uint64_t first, uint64_t end)
{
	for (uint64_t step = first; step < end; step++) {
		for (uint32_t shard = 0; step == 2 && shard < cluster->shard_count; shard++)
			for (uint32_t table = 0; table < cluster->table_count; table++)
				ps_store_set_learning_rate(cluster->stores[shard][table], 1.0 / 30);
		cluster_step(cluster, step);
	}
}

Test(restore, training_resumes_with_the_same_bits_on_any_number_of_shards)
{
	static const uint32_t shard_counts[] = {1, 3, 8, 2};

	for (int rule = 0; rule < RULE_CASES; rule++) {
		struct til_ps_table_options options[] = {
		        {.name = "sparse", .row_length = 5},
		        {.name = "dense \"ü\"/../x", .length = 7 * 999, .row_length = 7},
		        {.name = "on one shard", .length = 3, .row_length = 3},
		};
		struct ps_table_spec specs[3];

		for (int i = 0; i < 3; i++) {
			options[i].type = (enum til_ps_type)((rule + i) % 4);
			options[i].optimizer = rule_case(rule);
			options[i].initializer = TIL_PS_NORMAL;
			options[i].initial_scale = 1;
			specs[i] = spec_of(options[i]);
		}

		struct cluster first = cluster_of(specs, 3, shard_counts[rule % 4]);
		struct cluster second = cluster_of(specs, 3, shard_counts[rule / 3 % 4]);

		run_steps(&first, 0, 4);
		cluster_cut(&first);
		run_steps(&first, 4, 8);
		expect_ok(cluster_write(&first));
		expect_ok(cluster_commit(&first, 1));
		cr_assert_eq(cluster_restore(&second, scratch), 1, "%s", til_last_error());
		run_steps(&second, 4, 8);
		cr_expect_eq(cluster_digest(&second), cluster_digest(&first), "rule case %d", rule);
		cluster_free(&first);
		cluster_free(&second);
	}
}

static void fixture_specs(struct ps_table_spec specs[4])
{
	specs[0] = spec_of((struct til_ps_table_options){.name = "counts", .length = 3, .type = TIL_PS_INT64});
	specs[1] = spec_of((struct til_ps_table_options){.name = "embedding",
	                                                 .row_length = 2,
	                                                 .type = TIL_PS_BFLOAT16,
	                                                 .initializer = TIL_PS_NORMAL,
	                                                 .initial_scale = 1,
	                                                 .seed = 9,
	                                                 .optimizer = rule_case(TIL_PS_ROWWISE_ADAGRAD)});
	specs[2] = spec_of(
	        (struct til_ps_table_options){.name = "linear", .row_length = 1, .optimizer = rule_case(TIL_PS_FTRL)});
	specs[3] = spec_of((struct til_ps_table_options){.name = "weights",
	                                                 .length = 12,
	                                                 .row_length = 4,
	                                                 .initializer = TIL_PS_UNIFORM,
	                                                 .initial_scale = 1,
	                                                 .optimizer = rule_case(TIL_PS_ADAMW)});
}

/* Never rewrite the fixture: users have such files. It also pins the placement of ids and the initial values. */
Test(restore, a_checkpoint_of_format_version_1_resumes_as_it_always_has)
{
	struct ps_table_spec specs[4];

	fixture_specs(specs);

	struct cluster resumed = cluster_of(specs, 4, 3), unbroken = cluster_of(specs, 4, 2);

	run_steps(&unbroken, 0, 3);
	cr_assert_eq(cluster_restore(&resumed, FIXTURES "/version-1"), 1, "%s", til_last_error());
	run_steps(&resumed, 3, 5);
	run_steps(&unbroken, 3, 5);
	cr_expect_eq(cluster_digest(&resumed), cluster_digest(&unbroken));
	cluster_free(&resumed);
	cluster_free(&unbroken);
}

Test(restore, the_summary_has_the_step_the_positions_and_every_table)
{
	struct ps_checkpoint_summary summary;
	struct ps_table_spec specs[4];

	fixture_specs(specs);
	cr_expect_eq(ps_checkpoint_newest(in_scratch("not yet"), &summary), 0);
	cr_expect_eq(ps_checkpoint_newest(scratch, &summary), 0);
	cr_assert_eq(ps_checkpoint_newest(FIXTURES "/version-1", &summary), 1);
	cr_expect(summary.number == 1 && summary.step == 10 && summary.worker_count == 2 && summary.table_count == 4);
	cr_expect(summary.positions[0].bytes == 6 && summary.positions[1].bytes == 0);
	cr_expect_arr_eq(summary.positions[0].data, "\0\377here", 6);
	for (int i = 0; i < 4; i++)
		expect_ok(ps_spec_compare(&specs[i], "the job", &summary.tables[i], "the checkpoint"));
	ps_checkpoint_summary_free(&summary);
	expect_error(ps_checkpoint_newest(FIXTURES "/version-1/checkpoint-000001", &summary), -EINVAL,
	             "is one checkpoint");
}

Test(restore, a_table_may_be_new_or_change_its_rate_but_not_its_shape)
{
	struct ps_table_spec spec = spec_of(
	        (struct til_ps_table_options){.length = 1, .optimizer = til_ps_optimizer_defaults(TIL_PS_SGD, 1)});
	struct ps_table_spec specs[] = {spec, spec, spec};
	struct cluster saved = cluster_of(&spec, 1, 1);
	struct ps_update update;

	ps_dense_set(saved.stores[0][0], 0, 1, &(float){100});
	ps_store_set_learning_rate(saved.stores[0][0], 2);
	cluster_save(&saved);
	specs[0].name[0] = 'c';
	specs[1].options.optimizer.learning_rate = 8;
	specs[2].options.length = 2;

	struct cluster next = cluster_of(specs, 3, 1);

	cr_expect_eq(ps_checkpoint_restore(scratch, 1, next.stores[0][0]), 0);
	cr_assert_eq(ps_checkpoint_restore(scratch, 1, next.stores[0][1]), 1);
	ps_store_begin_update(next.stores[0][1], 1, &update);
	ps_dense_update(next.stores[0][1], &update, 0, 1, &(float){1}, NULL);
	cr_expect_eq(*(const float *)ps_dense_values(next.stores[0][1]), 92);
	expect_error(ps_checkpoint_restore(scratch, 1, next.stores[0][2]), -EEXIST,
	             "has length 1 but this job has length 2");
	cluster_free(&saved);
	cluster_free(&next);
}

Test(restore, no_saved_row_is_dropped_to_fit_a_memory_limit)
{
	struct ps_table_spec roomy = spec_of((struct til_ps_table_options){.row_length = 4}), tight = roomy;

	tight.options.memory_limit = 1000;

	struct cluster first = cluster_of(&roomy, 1, 2), second = cluster_of(&tight, 1, 3);

	cluster_step(&first, 0);

	uint64_t digest = cluster_digest(&first);

	cluster_save(&first);
	cr_assert_eq(cluster_restore(&second, scratch), 1, "%s", til_last_error());
	cr_expect_eq(cluster_digest(&second), digest);
	cluster_free(&first);
	cluster_free(&second);
}

Test(restore, old_and_unfinished_checkpoints_go_but_never_a_users_files)
{
	struct cluster empty = cluster_of(NULL, 0, 2);
	uint64_t *numbers;
	size_t count;

	cluster_save(&empty);
	fclose(fopen(in_scratch("checkpoint-000001/notes.txt"), "w"));
	mkdir(in_scratch("checkpoint-7"), 0700);
	cluster_cut(&empty);
	expect_ok(cluster_write(&empty));
	for (int i = 0; i < 3; i++)
		cluster_save(&empty);
	expect_ok(til_ps_saved_list(scratch, &numbers, &count));
	cr_expect(count == 2 && numbers[0] == 4 && numbers[1] == 5);
	cr_expect(access(in_scratch("checkpoint-000002.partial"), F_OK) &&
	          access(in_scratch("checkpoint-000003"), F_OK));
	cr_expect(!access(in_scratch("checkpoint-000001.partial/notes.txt"), F_OK) &&
	          !access(in_scratch("checkpoint-7"), F_OK));
	free(numbers);
	cluster_free(&empty);
}

/* Checks the offsets in the safetensors header, which other programs go by, and returns the manifest's version. */
static json_int_t save_and_check_alignment(struct cluster *cluster)
{
	static char text[4096];
	const char *name;
	json_t *entry;
	uint64_t length;

	cluster_step(cluster, 0);
	cluster_save(cluster);
	snprintf(text, sizeof(text), "checkpoint-%06d/shard-0000.safetensors", (int)cluster->number);
	FILE *file = fopen(in_scratch(text), "r");

	cr_assert(fread(&length, sizeof(length), 1, file) && length % 8 == 0 && fread(text, length, 1, file));
	fclose(file);
	json_t *header = json_loadb(text, length, 0, NULL);

	json_object_del(header, "__metadata__");
	cr_assert_geq(json_object_size(header), cluster->table_count);
	json_object_foreach (header, name, entry) {
		int size = strstr(json_string_value(json_object_get(entry, "dtype")), "64") ? 8 : 4;

		cr_expect_eq(json_integer_value(json_array_get(json_object_get(entry, "data_offsets"), 0)) % size, 0,
		             "%s is misaligned", name);
	}
	json_decref(header);
	snprintf(text, sizeof(text), "checkpoint-%06d/" PS_MANIFEST_NAME, (int)cluster->number);
	json_t *manifest = json_load_file(in_scratch(text), 0, NULL);
	json_int_t version = json_integer_value(json_object_get(manifest, "version"));

	json_decref(manifest);
	return version;
}

Test(restore, every_tensor_is_aligned_and_version_2_is_used_only_where_that_needs_it)
{
	for (uint64_t length = 2; length <= 3; length++) {
		struct ps_table_spec specs[] = {
		        spec_of((struct til_ps_table_options){.name = "a", .length = length}),
		        spec_of((struct til_ps_table_options){.name = "b", .length = 5, .type = TIL_PS_FLOAT64}),
		        spec_of((struct til_ps_table_options){.name = "c", .row_length = 2}),
		};
		struct cluster saved = cluster_of(specs, 3, 1), resumed = cluster_of(specs, 3, 2);

		cr_expect_eq(save_and_check_alignment(&saved), length == 2 ? 1 : 2);
		cr_assert_eq(cluster_restore(&resumed, scratch), 1, "%s", til_last_error());
		cr_expect_eq(cluster_digest(&resumed), cluster_digest(&saved));
		cluster_free(&saved);
		cluster_free(&resumed);
	}
}

Test(restore, a_member_that_version_1_lacks_makes_version_2)
{
	const char *const before[] = {"\"header_bytes\"", "\"parts\"", "\"seed\"", "\"first\""};
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){.name = "a", .row_length = 2});
	struct cluster cluster = cluster_of(&spec, 1, 1);

	for (size_t i = 0; i < sizeof(before) / sizeof(*before); i++) {
		cluster_cut(&cluster);
		expect_ok(cluster_write(&cluster));
		char *plain = cluster.receipts[0], *place = strstr(plain, before[i]), name[64];

		cr_assert_gt(asprintf(cluster.receipts, "%.*s\"new\":1,%s", (int)(place - plain), plain, place), 0);
		free(plain);
		expect_ok(cluster_commit(&cluster, 1));
		snprintf(name, sizeof(name), "checkpoint-%06d/" PS_MANIFEST_NAME, (int)cluster.number);
		json_t *manifest = json_load_file(in_scratch(name), 0, NULL);

		cr_expect_eq(json_integer_value(json_object_get(manifest, "version")), 2, "beside %s", before[i]);
		json_decref(manifest);
	}
	cluster_free(&cluster);
}

Test(restore, a_folder_has_one_job_at_a_time_and_hosts_can_tell_that_they_see_it)
{
	expect_error(ps_checkpoint_check_shared(scratch), -ENOENT, "shared file system");
	int lock = ps_checkpoint_lock(scratch);

	cr_assert_geq(lock, 0, "%s", til_last_error());
	expect_ok(ps_checkpoint_check_shared(scratch));
	expect_error(ps_checkpoint_lock(scratch), -EBUSY, "in use by another job (pid ");
	ps_checkpoint_unlock(lock);
	lock = ps_checkpoint_lock(scratch);
	cr_assert_geq(lock, 0, "%s", til_last_error());
	ps_checkpoint_unlock(lock);
}

Test(restore, an_open_checkpoint_loads_without_optimizer_state_even_once_it_is_removed)
{
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){
	        .name = "rows", .row_length = 8, .optimizer = til_ps_optimizer_defaults(TIL_PS_ADAM, 1)});
	struct cluster trained = cluster_of(&spec, 1, 1);
	struct ps_store_place place = {.shard_count = 1, .numa_node = -1, .read_only = true};
	float row[8], expected[8] = {1, 2, 3, 4, 5, 6, 7, 8};
	atomic_bool cancelled = true;
	struct til_ps_saved *saved;
	struct ps_store *store;

	expect_ok(ps_sparse_set(trained.stores[0][0], &(uint64_t){7}, 1, expected));
	cluster_save(&trained);
	expect_ok(ps_checkpoint_open(scratch, 1, &cancelled, &saved));
	cluster_cut(&trained);
	expect_ok(cluster_write(&trained));
	expect_ok(cluster_commit(&trained, 1));
	expect_error(ps_checkpoint_open(scratch, 1, NULL, &(struct til_ps_saved *){0}), -ENOENT, "there is no");

	expect_ok(ps_store_create(&spec, &place, &store));
	expect_error(ps_checkpoint_load(saved, store), -ECANCELED, "cancelled");
	cancelled = false;
	cr_assert_eq(ps_checkpoint_load(saved, store), 1, "%s", til_last_error());
	expect_ok(ps_sparse_pull(store, &(uint64_t){7}, 1, row));
	cr_expect_arr_eq(row, expected, sizeof(row));
	cr_expect_eq(ps_store_usage(trained.stores[0][0]).bytes - ps_store_usage(store).bytes, 2 * sizeof(row));
	ps_store_destroy(store);
	til_ps_saved_close(saved);
	cluster_free(&trained);
}
