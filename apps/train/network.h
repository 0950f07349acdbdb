/* A classifier with one hidden layer of rectified units. It knows nothing of the parameter server. */
#ifndef TRAIN_NETWORK_H
#define TRAIN_NETWORK_H

#include <stddef.h>

struct network {
	size_t inputs;
	size_t hidden;
	size_t classes;
	/* Both are flat: [inputs + 1][hidden], then [hidden + 1][classes]. Each layer's last row is its bias. */
	size_t weight_count;
	float *weights;
	float *gradient;
	float *input; /* Put an example here. */
	float *activations;
	float *hidden_errors;
	float *scores;
};

int network_init(struct network *network, size_t inputs, size_t hidden, size_t classes);
void network_free(struct network *network);

/* The class of the input. */
size_t network_predict(struct network *network);
void network_clear_gradient(struct network *network);
/* Add @share times the input's gradient. Returns its loss. */
float network_add_gradient(struct network *network, size_t label, float share);

#endif
