#include "network.h"

#include "softmax.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/base.h>

int network_init(struct network *network, size_t inputs, size_t hidden, size_t classes)
{
	size_t weight_count = (inputs + 1) * hidden + (hidden + 1) * classes;

	*network = (struct network){
	        .inputs = inputs,
	        .hidden = hidden,
	        .classes = classes,
	        .weight_count = weight_count,
	        .weights = calloc(weight_count, sizeof(float)),
	        .gradient = calloc(weight_count, sizeof(float)),
	        .input = calloc(inputs + 1, sizeof(float)),
	        .activations = calloc(hidden + 1, sizeof(float)),
	        .hidden_errors = calloc(hidden, sizeof(float)),
	        .scores = calloc(classes, sizeof(float)),
	};
	if (!network->weights || !network->gradient || !network->input || !network->activations ||
	    !network->hidden_errors || !network->scores)
		return til_fail(-ENOMEM, "no memory for a network of %zu weights; lower --hidden", weight_count);
	/* A bias is the weight of an input that is always 1. */
	network->input[inputs] = 1;
	network->activations[hidden] = 1;
	return 0;
}

void network_free(struct network *network)
{
	free(network->weights);
	free(network->gradient);
	free(network->input);
	free(network->activations);
	free(network->hidden_errors);
	free(network->scores);
}

/* About half of all pixels and activations are zero, so both directions skip those. */
static void forward(const float *weights, const float *in, size_t inputs, float *out, size_t outputs)
{
	memset(out, 0, outputs * sizeof(*out));
	for (size_t i = 0; i <= inputs; i++)
		if (in[i] != 0)
			add_scaled(out, weights + i * outputs, in[i], outputs);
}

static void backward(float *gradient, const float *in, size_t inputs, const float *errors, size_t outputs, float share)
{
	for (size_t i = 0; i <= inputs; i++)
		if (in[i] != 0)
			add_scaled(gradient + i * outputs, errors, share * in[i], outputs);
}

static size_t second_layer(const struct network *network)
{
	return (network->inputs + 1) * network->hidden;
}

size_t network_predict(struct network *network)
{
	forward(network->weights, network->input, network->inputs, network->activations, network->hidden);
	for (size_t i = 0; i < network->hidden; i++)
		network->activations[i] = network->activations[i] < 0 ? 0 : network->activations[i];
	forward(network->weights + second_layer(network), network->activations, network->hidden, network->scores,
	        network->classes);
	return best_score(network->scores, network->classes);
}

void network_clear_gradient(struct network *network)
{
	memset(network->gradient, 0, network->weight_count * sizeof(float));
}

float network_add_gradient(struct network *network, size_t label, float share)
{
	const float *weights = network->weights + second_layer(network);
	float *errors = network->scores;

	network_predict(network);

	float loss = softmax_loss(errors, network->classes, label);

	for (size_t i = 0; i < network->hidden; i++) {
		float error = 0;

		for (size_t j = 0; j < network->classes; j++)
			error += weights[i * network->classes + j] * errors[j];
		network->hidden_errors[i] = network->activations[i] > 0 ? error : 0;
	}
	backward(network->gradient + second_layer(network), network->activations, network->hidden, errors,
	         network->classes, share);
	backward(network->gradient, network->input, network->inputs, network->hidden_errors, network->hidden, share);
	return loss;
}
