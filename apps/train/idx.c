#include "idx.h"

#include "input.h"

#include <dirent.h>
#include <errno.h>
#include <float.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum idx_type {
	U8 = 0x08,
	I8 = 0x09,
	I16 = 0x0b,
	I32 = 0x0c,
	F32 = 0x0d,
	F64 = 0x0e
};

enum {
	IDX_LABEL_LIMIT = 65536
};

#define FILE_BYTES_MAX ((size_t)1 << 46)

static size_t type_size(uint8_t type)
{
	static const uint8_t sizes[] = {[U8] = 1, [I8] = 1, [I16] = 2, [I32] = 4, [F32] = 4, [F64] = 8};

	return type < sizeof(sizes) ? sizes[type] : 0;
}

static uint64_t big_endian(const uint8_t *bytes, size_t count)
{
	uint64_t value = 0;

	for (size_t i = 0; i < count; i++)
		value = value << 8 | bytes[i];
	return value;
}

static double value_at(const struct idx_array *array, size_t index)
{
	size_t size = type_size(array->type);
	union {
		uint64_t bits;
		double real;
	} wide = {big_endian(array->data + index * size, size)};
	union {
		uint32_t bits;
		float real;
	} narrow = {(uint32_t)wide.bits};

	switch (array->type) {
	case I8:
		return (int8_t)narrow.bits;
	case I16:
		return (int16_t)narrow.bits;
	case I32:
		return (int32_t)narrow.bits;
	case F32:
		return narrow.real;
	case F64:
		return wide.real;
	default:
		return narrow.bits;
	}
}

/* Finding the files */

/* Whether one name is the other with ".gz". */
static bool is_gzipped_name_of(const char *plain, const char *other)
{
	return !strncmp(plain, other, strlen(plain)) && !strcasecmp(other + strlen(plain), ".gz");
}

static bool is_candidate(DIR *folder, const char *name, const char *pattern)
{
	struct stat status;

	return !fnmatch(pattern, name, FNM_CASEFOLD | FNM_EXTMATCH | FNM_PERIOD) &&
	       (fstatat(dirfd(folder), name, &status, 0) || !S_ISDIR(status.st_mode));
}

/* Names vary, as train-images-idx3-ubyte.gz, train-images.idx3-ubyte and emnist-digits-test-labels-idx1-ubyte do. */
static int choose_file(DIR *folder, const char *dir, bool training, const char *content, char chosen[NAME_MAX + 1])
{
	const char *purpose = training ? "training" : "test";
	char pattern[128];

	snprintf(pattern, sizeof(pattern), "*@(%s)[-_.]%s?([-_.]idx?([0-9]))?([-_.]+([a-z]))?(.gz)",
	         training ? "train|training" : "t10k|test", content);
	*chosen = 0;
	rewinddir(folder);
	for (const struct dirent *entry; (entry = readdir(folder));) {
		if (!is_candidate(folder, entry->d_name, pattern) || is_gzipped_name_of(chosen, entry->d_name))
			continue;
		if (*chosen && !is_gzipped_name_of(entry->d_name, chosen))
			return til_fail(-EINVAL, "%s has two files of %s %s, %s and %s; move one away", dir, purpose,
			                content, chosen, entry->d_name);
		snprintf(chosen, NAME_MAX + 1, "%s", entry->d_name);
	}
	if (!*chosen)
		return til_fail(-ENOENT, "%s/%s-%s-idx%d-ubyte is missing, with or without .gz; it holds the %s %s",
		                dir, training ? "train" : "t10k", content, strcmp(content, "images") ? 1 : 3, purpose,
		                content);
	return 0;
}

/* Reading one */

static int read_header(struct input *input, struct idx_array *array)
{
	uint8_t bytes[4 * UINT8_MAX];
	ssize_t got = input_read(input, bytes, 4);

	if (got < 0)
		return (int)got;
	if (got == 4 && (bytes[0] || bytes[1] || !type_size(bytes[2]) || !bytes[3])) {
		ssize_t more = input_read(input, bytes + 4, 28);
		const char *kind = input_foreign_kind(bytes, more < 0 ? 4 : 4 + (size_t)more);

		return til_fail(-EBADMSG, "%s is not an IDX file: it is %s", array->path,
		                kind ? kind : "something else, as its first four bytes are no IDX magic number");
	}
	if (got == 4) {
		array->type = bytes[2];
		array->dimension_count = bytes[3];
		got = input_read(input, bytes, 4 * (size_t)array->dimension_count);
	}
	if (got < 0)
		return (int)got;
	if (!array->dimension_count || got < 4 * array->dimension_count)
		return til_fail(-EBADMSG, "%s is truncated: it ends within its header; fetch it again", array->path);

	size_t total = 1;

	for (int i = 0; i < array->dimension_count; i++)
		if (__builtin_mul_overflow(total, big_endian(bytes + 4 * i, 4), &total) || total > FILE_BYTES_MAX)
			return til_fail(-EBADMSG,
			                "%s is damaged: its header gives impossible sizes, which must be big-endian",
			                array->path);
	if (!total)
		return til_fail(-EBADMSG, "%s holds no examples", array->path);
	array->count = (uint32_t)big_endian(bytes, 4);
	array->item_length = total / array->count;
	return 0;
}

/* The buffer grows with what the file really holds, whatever its header claims. */
static int read_data(struct input *input, struct idx_array *array)
{
	size_t wanted = array->count * array->item_length * type_size(array->type), have = 0;

	for (size_t room = 64 << 20; have <= wanted; room *= 2) {
		room = room < wanted + 1 ? room : wanted + 1;

		uint8_t *grown = realloc(array->data, room);

		if (!grown)
			return til_fail(-ENOMEM, "no memory for the %zu MiB of %s", wanted >> 20, array->path);
		array->data = grown;

		ssize_t got = input_read(input, grown + have, room - have);

		if (got < 0)
			return (int)got;
		have += (size_t)got;
		if (have < room)
			break;
	}
	if (have < wanted)
		return til_fail(-EBADMSG,
		                "%s is truncated: its header promises %zu bytes of data and it has %zu; fetch it again",
		                array->path, wanted, have);
	if (have > wanted)
		return til_fail(-EBADMSG,
		                "%s is damaged: it has more than the %zu bytes of data that its header promises",
		                array->path, wanted);
	return 0;
}

static int read_array(DIR *folder, const char *dir, bool training, const char *content, struct idx_array *array)
{
	char name[NAME_MAX + 1];
	struct input input = {0};
	int status = choose_file(folder, dir, training, content, name);

	if (!status && asprintf(&array->path, "%s/%s", dir, name) < 0) {
		array->path = NULL;
		status = til_fail(-ENOMEM, "out of memory");
	}
	if (!status)
		status = input_open(&input, array->path);
	if (!status)
		status = read_header(&input, array);
	if (!status)
		status = read_data(&input, array);
	input_close(&input);
	return status;
}

/* Checking that they belong together */

static int count_classes(const struct idx_array *labels, size_t *class_count)
{
	for (uint32_t i = 0; i < labels->count; i++) {
		double label = value_at(labels, i);

		if (!(label >= 0 && label < IDX_LABEL_LIMIT) || label != floor(label))
			return til_fail(-EBADMSG,
			                "%s: example %" PRIu32
			                " has the label %g; labels are whole numbers from 0 to %d",
			                labels->path, i + 1, label, IDX_LABEL_LIMIT - 1);
		if ((size_t)label >= *class_count)
			*class_count = (size_t)label + 1;
	}
	return 0;
}

static int find_scale(const struct idx_array *images, float *scale)
{
	size_t total = images->count * images->item_length;
	uint8_t largest_byte = 0;
	double largest = 0;

	for (size_t i = 0; images->type == U8 && i < total; i++)
		largest_byte = images->data[i] > largest_byte ? images->data[i] : largest_byte;
	for (size_t i = 0; images->type != U8 && i < total; i++) {
		double size = fabs(value_at(images, i));

		if (!(size <= FLT_MAX))
			return til_fail(-EBADMSG, "%s: example %zu holds %g, which is no finite float32", images->path,
			                i / images->item_length + 1, value_at(images, i));
		largest = size > largest ? size : largest;
	}
	largest += largest_byte;
	*scale = largest >= FLT_MIN ? (float)(1 / largest) : 1;
	return 0;
}

static int read_set(DIR *folder, const char *dir, bool training, struct idx_set *set, size_t *class_count)
{
	const struct idx_array *images = &set->images, *labels = &set->labels;
	int status = read_array(folder, dir, training, "images", &set->images);

	if (status)
		return status;
	if (images->dimension_count == 1)
		return til_fail(-EBADMSG, "%s holds labels, not images: it has one dimension; were two files swapped?",
		                images->path);
	status = read_array(folder, dir, training, "labels", &set->labels);
	if (status)
		return status;
	if (labels->item_length != 1)
		return til_fail(-EBADMSG,
		                "%s holds images, not labels: it has %zu values per example; were two files swapped?",
		                labels->path, labels->item_length);
	if (labels->count != images->count)
		return til_fail(-EBADMSG,
		                "%s has %" PRIu32 " labels but %s has %" PRIu32 " images; they are not a pair",
		                labels->path, labels->count, images->path, images->count);
	set->count = images->count;
	set->feature_count = images->item_length;
	status = count_classes(labels, class_count);
	return status ? status : find_scale(images, &set->scale);
}

int idx_load(const char *dir, struct idx_data *data)
{
	DIR *folder = opendir(dir);

	*data = (struct idx_data){0};
	if (!folder)
		return til_fail(-errno,
		                "cannot open the folder %s: %s; --idx takes the folder that holds the four IDX files",
		                dir, strerror(errno));

	int status = read_set(folder, dir, true, &data->train, &data->class_count);

	if (!status)
		status = read_set(folder, dir, false, &data->test, &data->class_count);
	closedir(folder);
	if (!status && data->test.feature_count != data->train.feature_count)
		return til_fail(
		        -EBADMSG,
		        "%s has images of %zu values but %s has images of %zu; they are from different data sets",
		        data->test.images.path, data->test.feature_count, data->train.images.path,
		        data->train.feature_count);
	data->test.scale = data->train.scale;
	return status;
}

void idx_free(struct idx_data *data)
{
	struct idx_array *arrays[] = {&data->train.images, &data->train.labels, &data->test.images, &data->test.labels};

	for (size_t i = 0; i < sizeof(arrays) / sizeof(arrays[0]); i++) {
		free(arrays[i]->path);
		free(arrays[i]->data);
	}
}

uint32_t idx_example(const struct idx_set *set, size_t index, float *restrict features)
{
	size_t first = index * set->feature_count;

	if (set->images.type == U8)
		for (size_t i = 0; i < set->feature_count; i++)
			features[i] = (float)set->images.data[first + i] * set->scale;
	else
		for (size_t i = 0; i < set->feature_count; i++)
			features[i] = (float)value_at(&set->images, first + i) * set->scale;
	return (uint32_t)value_at(&set->labels, index);
}
