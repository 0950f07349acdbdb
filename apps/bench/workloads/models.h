/* The lengths of well-known models' parameter tensors, first layer first. Each returns how many there are. */
#ifndef BENCH_MODELS_H
#define BENCH_MODELS_H

#include <stdint.h>

unsigned resnet50_lengths(uint64_t *lengths);
unsigned vgg16_lengths(uint64_t *lengths);

#endif
