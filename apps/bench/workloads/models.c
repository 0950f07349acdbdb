#include "workloads/models.h"
#include "bench.h"

/* A weight, then @vectors of one value per output: a bias, or a batch norm's two. */
static uint64_t *layer(uint64_t *next, uint64_t inputs, uint64_t outputs, unsigned kernel, unsigned vectors)
{
	*next++ = inputs * outputs * kernel * kernel;
	while (vectors--)
		*next++ = outputs;
	return next;
}

/* 161 tensors, 25,557,032 values. */
unsigned resnet50_lengths(uint64_t *lengths)
{
	static const unsigned blocks[] = {3, 4, 6, 3};
	uint64_t *next = layer(lengths, 3, 64, 7, 2), inputs = 64;

	for (unsigned stage = 0, width = 64; stage < COUNT_OF(blocks); stage++, width *= 2) {
		for (unsigned block = 0; block < blocks[stage]; block++, inputs = 4 * width) {
			next = layer(next, inputs, width, 1, 2);
			next = layer(next, width, width, 3, 2);
			next = layer(next, width, 4 * width, 1, 2);
			if (!block)
				next = layer(next, inputs, 4 * width, 1, 2);
		}
	}
	return layer(next, inputs, 1000, 1, 1) - lengths;
}

/* 32 tensors, 138,357,544 values. */
unsigned vgg16_lengths(uint64_t *lengths)
{
	static const unsigned channels[] = {3, 64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512};
	uint64_t *next = lengths;

	for (unsigned i = 1; i < COUNT_OF(channels); i++)
		next = layer(next, channels[i - 1], channels[i], 3, 1);
	next = layer(next, 512, 4096, 7, 1);
	next = layer(next, 4096, 4096, 1, 1);
	return layer(next, 4096, 1000, 1, 1) - lengths;
}
