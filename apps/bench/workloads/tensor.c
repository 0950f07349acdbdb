#include "workloads/tensor.h"

void tensor_make(struct tensor *tensor, unsigned table, unsigned phase)
{
	tensor->length = node.tables[table].length;
	tensor->values = node_alloc(tensor->length * sizeof(float));
	tensor->result = node_alloc(tensor->length * sizeof(float));
	for (uint32_t i = 0, length = tensor->length; i < length; i++)
		tensor->values[i] = (int)(1 + (i + phase) % PATTERN_PERIOD);
	tensor->request = (struct request){.table = table, tensor->values, tensor->result};
}

struct request *tensor_request(struct tensor *tensor, enum til_ps_operation operation)
{
	tensor->request.operation = operation;
	tensor->pushes += operation != TIL_PS_PULL;
	return &tensor->request;
}

void tensor_check(const struct tensor *tensor)
{
	float pushes = tensor->pushes;
	unsigned differences = 0;

	for (size_t i = 0; i < tensor->length; i++)
		differences += tensor->result[i] != pushes * tensor->values[i];
	node.wrong += differences != 0;
}

void tensor_check_pushes(struct tensor *tensor)
{
	request_call(tensor_request(tensor, TIL_PS_PULL));
	tensor_check(tensor);
	if (tensor->pushes < EXACT_PUSHES / 2)
		return;
	for (size_t i = 0; i < tensor->length; i++)
		tensor->result[i] = -tensor->result[i];
	tensor->request.values = tensor->result;
	request_call(tensor_request(tensor, TIL_PS_PUSH));
	tensor->request.values = tensor->values;
	tensor->pushes = 0;
}
