/* Groups and their requests. The capsule of a group is valid until it or its job is closed. */
#include "request.h"

#include <tillite/ps_collective.h>

#define GROUP_CAPSULE "tillite.group"

/* As the constants in group.py. */
enum kind {
	ALLREDUCE,
	REDUCE,
	REDUCE_SCATTER,
	BROADCAST,
	ALLGATHER,
	GATHER,
	SCATTER,
	BARRIER,
	SEND,
	RECEIVE
};

static int group_from_capsule(PyObject *capsule, void *group)
{
	*(void **)group = PyCapsule_GetPointer(capsule, GROUP_CAPSULE);
	return *(void **)group != NULL;
}

PyObject *job_open_group(struct job *job, PyObject *arguments)
{
	struct til_ps_group *group = NULL;
	struct nogil nogil;
	const char *name;
	Py_buffer ranks;
	bool is_open;

	if (!PyArg_ParseTuple(arguments, "sy*", &name, &ranks))
		return NULL;
	is_open =
	        nogil_begin(&nogil, job, false) &&
	        nogil_end(&nogil, til_ps_group_open(nogil.ps, ranks.buf, (int)(ranks.len / sizeof(int)), name, &group));
	PyBuffer_Release(&ranks);
	return is_open ? PyCapsule_New(group, GROUP_CAPSULE, NULL) : NULL;
}

PyObject *job_close_group(struct job *job, PyObject *arguments)
{
	struct til_ps_group *group;
	struct nogil nogil;

	if (!PyArg_ParseTuple(arguments, "O&", group_from_capsule, &group))
		return NULL;
	if (job->ps && !(nogil_begin(&nogil, job, false) && nogil_end(&nogil, til_ps_group_close(group))))
		return NULL;
	Py_RETURN_NONE;
}

struct call {
	struct til_ps_group *group;
	int kind;
	Py_ssize_t count;
	int type; /* Or the tag. */
	int reduction;
	int rank; /* Of the root, or of the other end. */
};

static int start_call(const struct call *call, struct request *request)
{
	void *values = request->buffers[VALUES].buf, *result = request->buffers[RESULT].buf;
	const struct til_ps_how *how = &request->how;
	struct til_ps_group *group = call->group;
	size_t count = (size_t)call->count;

	switch (call->kind) {
	case ALLREDUCE:
		return til_ps_group_allreduce(group, values, result, count, call->type, call->reduction, how, NULL);
	case REDUCE:
		return til_ps_group_reduce(group, values, result, count, call->type, call->reduction, call->rank, how,
		                           NULL);
	case REDUCE_SCATTER:
		return til_ps_group_reduce_scatter(group, values, result, count, call->type, call->reduction, how,
		                                   NULL);
	case BROADCAST:
		return til_ps_group_broadcast(group, values ? values : result, count, call->rank, how, NULL);
	case ALLGATHER:
		return til_ps_group_allgather(group, values, count, result, how, NULL);
	case GATHER:
		return til_ps_group_gather(group, values, count, result, call->rank, how, NULL);
	case SCATTER:
		return til_ps_group_scatter(group, values, count, result, call->rank, how, NULL);
	case SEND:
		return til_ps_group_send(group, call->rank, call->type, values, count, how, NULL);
	case RECEIVE:
		return til_ps_group_receive(group, call->rank, call->type, result, count, &request->sender, how, NULL);
	default:
		return til_ps_group_barrier(group, how, NULL);
	}
}

PyObject *job_start_in_group(struct job *job, PyObject *arguments)
{
	struct request *request;
	struct start start = {0};
	struct call call;

	if (!PyArg_ParseTuple(arguments, "O&iOOniiiiK", group_from_capsule, &call.group, &call.kind,
	                      &start.memory[VALUES], &start.memory[RESULT], &call.count, &call.type, &call.reduction,
	                      &call.rank, &start.priority, &start.timeout_ns) ||
	    !(request = prepare(job, arguments, &start)))
		return NULL;
	return launched(&start, request, start_call(&call, request));
}

/* The third buffer holds the sizes that are sent, and then those that are received. */
PyObject *job_start_alltoall(struct job *job, PyObject *arguments)
{
	struct til_ps_group *group;
	struct request *request;
	struct start start = {0};

	if (!PyArg_ParseTuple(arguments, "O&OOOiK", group_from_capsule, &group, &start.memory[VALUES],
	                      &start.memory[RESULT], &start.memory[IDS], &start.priority, &start.timeout_ns) ||
	    !(request = prepare(job, arguments, &start)))
		return NULL;

	const size_t *sizes = request->buffers[IDS].buf;

	return launched(&start, request,
	                til_ps_group_alltoall(group, request->buffers[VALUES].buf, sizes, request->buffers[RESULT].buf,
	                                      sizes + til_ps_group_size(group), &request->how, NULL));
}
