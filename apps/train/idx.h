/* Data sets in IDX files, the format of MNIST and Fashion-MNIST. */
#ifndef TRAIN_IDX_H
#define TRAIN_IDX_H

#include <stddef.h>
#include <stdint.h>

struct idx_array {
	char *path;
	uint8_t type; /* The IDX code of the element type. */
	uint8_t dimension_count;
	uint32_t count;     /* The first dimension. */
	size_t item_length; /* The product of the other dimensions. */
	uint8_t *data;      /* As in the file. */
};

struct idx_set {
	uint32_t count;
	size_t feature_count;
	float scale;
	struct idx_array images;
	struct idx_array labels;
};

struct idx_data {
	struct idx_set train;
	struct idx_set test;
	size_t class_count;
};

/* Find, read and check the four files in @dir. idx_free() must follow, even after an error. */
int idx_load(const char *dir, struct idx_data *data);
void idx_free(struct idx_data *data);
/* Write an example's features, scaled so that the training set's lie within 1 of zero. Returns its label. */
uint32_t idx_example(const struct idx_set *set, size_t index, float *features);

#endif
