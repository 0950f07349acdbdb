#include "examples.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* The path of a nameless file that holds @text. */
static const char *file_of(const char *text, size_t bytes)
{
	static char paths[2][32];
	static int made;
	int fd = memfd_create("data", 0);

	cr_assert_eq(write(fd, text, bytes), (ssize_t)bytes);
	snprintf(paths[++made % 2], sizeof(paths[0]), "/proc/self/fd/%d", fd);
	return paths[made % 2];
}

/* The examples in one spelling, or the error. */
static const char *reading_of(const char *text)
{
	static char reading[TIL_ERROR_MAX];
	struct libsvm reader;
	FILE *out = fmemopen(reading, sizeof(reading), "w");
	int status = libsvm_open(&reader, file_of(text, strlen(text)));
	uint64_t index;
	double label;
	float value;

	while (!status && (status = libsvm_next_example(&reader, &label)) == 1) {
		fprintf(out, "[%g", label);
		while ((status = libsvm_next_feature(&reader, &index, &value)) == 1)
			fprintf(out, " %lu:%g", index, value);
		fputc(']', out);
	}
	fclose(out);
	libsvm_close(&reader);
	return status ? til_last_error() : reading;
}

Test(libsvm, a_file_as_people_save_it_reads_like_a_clean_one)
{
	static const char *const spellings[] = {
	        "1 0:0.5 18446744073709551614:-20\n-1\n",
	        "+1 0:.5 18446744073709551614:-2e1\n-1",
	        "\357\273\2771.0\t0:5E-1  18446744073709551614:-20. \r\n\r\n-1 \r\n\032",
	        "1 0:0.5 18446744073709551614:-20\r-1\r",
	        "# made by a script\n\n  1 qid:7 0:0.50000000000000000000 18446744073709551614:-20 # note\n-1 QID:7#\n",
	        "1\302\2400:0.5 18446744073709551614:-20\n\357\273\277-1\n",
	};

	for (size_t i = 0; i < sizeof(spellings) / sizeof(spellings[0]); i++)
		cr_expect_str_eq(reading_of(spellings[i]), "[1 0:0.5 18446744073709551614:-20][-1]", "spelling %zu: %s",
		                 i, reading_of(spellings[i]));
}

Test(libsvm, a_fault_is_named_with_its_line_and_its_word)
{
	static const char *const cases[][2] = {
	        {"1 1:1\r\n\r\n1,3 1:1", ":3: \"1,3\" has a comma"},
	        {"1 1:0,5", ":1: \"1:0,5\" has a comma"},
	        {"label f1 f2", "\"label\" is not a label"},
	        {"nan 1:1", "\"nan\" is not a label"},
	        {"1:1 2:1", "must start with a label"},
	        {"1 0.5 0.7", "\"0.5\" is not index:value"},
	        {"1 -3:1", "\"-3:1\" is not index:value"},
	        {"1 18446744073709551615:1", "past the limit"},
	        {"1 99999999999999999999:1", "past the limit"},
	        {"1 4: 5:1", "\"4:\" has no value"},
	        {"1 4:1e39", "no finite number"},
	        {"1 4:1x", "no finite number"},
	        {"BZh91AY&SY", "bunzip2"},
	        {"\377\3761", "UTF-16"},
	};

	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++)
		cr_expect(strstr(reading_of(cases[i][0]), cases[i][1]), "case %zu: %s", i, reading_of(cases[i][0]));
}

Test(libsvm, long_lines_and_line_ends_that_straddle_a_read_are_counted_rightly)
{
	enum {
		FIRST_READ = 256 << 10
	};
	static char text[5 * FIRST_READ];

	for (int length = FIRST_READ - 3; length < 4 * FIRST_READ; length += length < FIRST_READ + 2 ? 1 : FIRST_READ) {
		sprintf(text, "1%*s\r\n2 x", length - 1, "7:1");
		cr_expect(strstr(reading_of(text), ":2: \"x\""), "%d bytes: %s", length, reading_of(text));
	}
}

static int survey(const char *train, const char *test, struct example_files *files)
{
	int status = example_files_open(files, file_of(train, strlen(train)), file_of(test, strlen(test)));

	example_files_close(files);
	return status;
}

Test(examples, labels_become_classes_and_files_that_disagree_are_refused)
{
	static struct example_files files;

	cr_assert_eq(survey("7\n-2\n7\n3\n", "3\n", &files), 0);
	cr_expect(files.class_count == 3 && files.labels[0] == -2 && files.labels[2] == 7 && files.train_count == 4);
	cr_expect(survey("1\n-1\n", "1\n0\n", &files) && strstr(til_last_error(), ":2: the label 0 is not in"));
	cr_expect(survey("1\n1\n", "1\n", &files) && strstr(til_last_error(), "needs two classes"));
	cr_expect(survey("0.25\n", "1\n", &files) && strstr(til_last_error(), "no regression"));
	cr_expect(survey("\n# nothing\n", "1\n", &files) && strstr(til_last_error(), "holds no examples"));
	cr_expect(survey("0\n1\n", "1 3:", &files) && strstr(til_last_error(), "no value"), "before any training");
}

Test(examples, workers_share_a_batch_by_rank)
{
	static const char text[] = "0 1:1\n1 2:1\n\n0 3:1 4:2\n1\n1 5:1\n";
	static struct example_files files;
	struct batch batch = {.row_length = 1};

	cr_assert_eq(example_files_open(&files, file_of(text, strlen(text)), file_of("1", 1)), 0);
	cr_assert_eq(examples_skip(&files.train, 1), 0);
	cr_assert_eq(batch_read(&batch, &files, &files.train, 4, 1, 2), 0);
	cr_expect(batch.example_count == 2 && batch.examples[0].class == 0 && batch.examples[1].class == 1);
	cr_expect_arr_eq(batch.ids, ((uint64_t[]){LIBSVM_RESERVED_INDEX, 3, 4, LIBSVM_RESERVED_INDEX, 5}), 40);
	cr_expect_eq(batch_read(&batch, &files, &files.train, 1, 0, 1), -EBADMSG);
	batch_free(&batch);
	example_files_close(&files);
}
