/* Requests, which own references to their memory until the library has finished with it. */
#include "request.h"

#include <tillite/ps_collective.h>

static void on_done(void *context, int status)
{
	struct request *request = context;

	request->status = status;
	if (status)
		request->error = strdup(til_last_error());
	atomic_store_explicit(&request->ended, true, memory_order_release);
}

static bool has_ended(void *context)
{
	return atomic_load_explicit(&((struct request *)context)->ended, memory_order_acquire);
}

static void release_memory(struct request *request)
{
	for (int i = 0; i < MAX_BUFFERS; i++)
		PyBuffer_Release(&request->buffers[i]);
	Py_CLEAR(request->arguments);
}

static void unlist(struct request *request)
{
	TAILQ_REMOVE(&request->job->running, request, link);
	request->job->running_count--;
	request->listed = false;
}

void requests_reap(struct job *job, bool all)
{
	TAILQ_HEAD(, request) ended = TAILQ_HEAD_INITIALIZER(ended);
	struct request *request, *next;

	/* Releasing memory can run Python code that changes the list, so unlink the requests first. */
	for (request = TAILQ_FIRST(&job->running); request; request = next) {
		next = TAILQ_NEXT(request, link);
		if (all || has_ended(request)) {
			unlist(request);
			TAILQ_INSERT_TAIL(&ended, request, link);
		}
	}
	job->reap_at = 2 * job->running_count;
	for (request = TAILQ_FIRST(&ended); request; request = next) {
		next = TAILQ_NEXT(request, link);
		release_memory(request);
		Py_DECREF((PyObject *)request);
	}
}

static void request_free(struct request *request)
{
	release_memory(request);
	if (request->status == 0)
		free(request->received);
	free(request->error);
	Py_XDECREF((PyObject *)request->job);
	PyObject_Free(request);
	Py_DECREF((PyObject *)request_type);
}

bool hold_memory(Py_buffer *buffer, PyObject *memory, bool writable)
{
	if (!memory || memory == Py_None)
		return true;
	if (!PyTuple_Check(memory))
		return PyObject_GetBuffer(memory, buffer, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) == 0;
	if (!PyTuple_GetItem(memory, 2))
		return false;
	buffer->buf = PyLong_AsVoidPtr(PyTuple_GetItem(memory, 0));
	buffer->len = PyLong_AsSsize_t(PyTuple_GetItem(memory, 1));
	return !PyErr_Occurred();
}

struct request *prepare(struct job *job, PyObject *arguments, struct start *start)
{
	if (job->running_count > job->reap_at)
		requests_reap(job, false);

	struct request *request = (struct request *)PyType_GenericAlloc(request_type, 0);

	if (!request)
		return NULL;
	Py_INCREF((PyObject *)job);
	request->job = job;
	Py_INCREF(arguments);
	request->arguments = arguments;
	request->how = (struct til_ps_how){
	        .size = sizeof(request->how),
	        .priority = start->priority,
	        .timeout_ns = start->timeout_ns,
	        .done = on_done,
	        .context = request,
	};
	for (int i = 0; i < MAX_BUFFERS && request; i++) {
		if (!hold_memory(&request->buffers[i], start->memory[i], i == RESULT))
			Py_CLEAR(request);
	}
	if (request && !nogil_begin(&start->nogil, job, false))
		Py_CLEAR(request);
	return request;
}

PyObject *launched(struct start *start, struct request *request, int status)
{
	if (!nogil_end(&start->nogil, status)) {
		Py_DECREF((PyObject *)request);
		return NULL;
	}
	Py_INCREF((PyObject *)request);
	TAILQ_INSERT_TAIL(&request->job->running, request, link);
	request->job->running_count++;
	request->listed = true;
	return (PyObject *)request;
}

PyObject *job_start_dense(struct job *job, PyObject *arguments)
{
	struct til_ps_table *table;
	struct request *request;
	struct start start = {0};
	int operation;

	if (!PyArg_ParseTuple(arguments, "O&iOOiK", table_from_capsule, &table, &operation, &start.memory[VALUES],
	                      &start.memory[RESULT], &start.priority, &start.timeout_ns) ||
	    !(request = prepare(job, arguments, &start)))
		return NULL;
	return launched(&start, request,
	                til_ps_start(table, operation, request->buffers[VALUES].buf, request->buffers[RESULT].buf,
	                             &request->how, NULL));
}

PyObject *job_start_rows(struct job *job, PyObject *arguments)
{
	struct til_ps_table *table;
	struct request *request;
	struct start start = {0};
	int operation;

	if (!PyArg_ParseTuple(arguments, "O&iOOOiK", table_from_capsule, &table, &operation, &start.memory[IDS],
	                      &start.memory[VALUES], &start.memory[RESULT], &start.priority, &start.timeout_ns) ||
	    !(request = prepare(job, arguments, &start)))
		return NULL;

	const Py_buffer *buffers = request->buffers;

	return launched(&start, request,
	                til_ps_start_rows(table, operation, buffers[IDS].buf, buffers[IDS].len / sizeof(uint64_t),
	                                  buffers[VALUES].buf, buffers[RESULT].buf, &request->how, NULL));
}

PyObject *job_start_allreduce(struct job *job, PyObject *arguments)
{
	struct request *request;
	struct start start = {0};
	Py_ssize_t count;
	int type, reduction;

	if (!PyArg_ParseTuple(arguments, "OOniiiK", &start.memory[VALUES], &start.memory[RESULT], &count, &type,
	                      &reduction, &start.priority, &start.timeout_ns) ||
	    !(request = prepare(job, arguments, &start)))
		return NULL;
	return launched(&start, request,
	                til_ps_allreduce(start.nogil.ps, request->buffers[VALUES].buf, request->buffers[RESULT].buf,
	                                 count, type, reduction, &request->how, NULL));
}

PyObject *job_start_broadcast(struct job *job, PyObject *arguments)
{
	struct request *request;
	struct start start = {0};
	int root;

	if (!PyArg_ParseTuple(arguments, "OOiiK", &start.memory[VALUES], &start.memory[RESULT], &root, &start.priority,
	                      &start.timeout_ns) ||
	    !(request = prepare(job, arguments, &start)))
		return NULL;

	const Py_buffer *data = &request->buffers[root == til_ps_rank(start.nogil.ps) ? VALUES : RESULT];

	return launched(&start, request,
	                til_ps_broadcast(start.nogil.ps, data->buf, data->len, root, &request->how, NULL));
}

PyObject *job_start_allgather(struct job *job, PyObject *arguments)
{
	struct request *request;
	struct start start = {0};

	if (!PyArg_ParseTuple(arguments, "OOiK", &start.memory[VALUES], &start.memory[RESULT], &start.priority,
	                      &start.timeout_ns) ||
	    !(request = prepare(job, arguments, &start)))
		return NULL;
	return launched(&start, request,
	                til_ps_allgather(start.nogil.ps, request->buffers[VALUES].buf, request->buffers[VALUES].len,
	                                 request->buffers[RESULT].buf, &request->how, NULL));
}

PyObject *job_start_send(struct job *job, PyObject *arguments)
{
	struct request *request;
	struct start start = {0};
	const char *name;
	int to;

	if (!PyArg_ParseTuple(arguments, "isOiK", &to, &name, &start.memory[VALUES], &start.priority,
	                      &start.timeout_ns) ||
	    !(request = prepare(job, arguments, &start)))
		return NULL;
	return launched(&start, request,
	                til_ps_send(start.nogil.ps, to, name, request->buffers[VALUES].buf,
	                            request->buffers[VALUES].len, &request->how, NULL));
}

PyObject *job_start_receive(struct job *job, PyObject *arguments)
{
	struct request *request;
	struct start start = {0};
	const char *name;
	int from;

	if (!PyArg_ParseTuple(arguments, "isiK", &from, &name, &start.priority, &start.timeout_ns) ||
	    !(request = prepare(job, arguments, &start)))
		return NULL;
	return launched(&start, request,
	                til_ps_receive(start.nogil.ps, from, name, &request->received, &request->received_bytes,
	                               &request->how, NULL));
}

/* Poll the network until the request ends or @wait_ns has passed. Returns false with an exception. */
static bool drive(struct request *request, uint64_t wait_ns)
{
	struct nogil nogil;

	if (!nogil_begin(&nogil, request->job, false))
		return false;

	int status = til_ps_wait_until(nogil.ps, has_ended, request, wait_ns);

	return nogil_end(&nogil, status == -EAGAIN || has_ended(request) ? 0 : status);
}

static PyObject *request_wait(struct request *request, PyObject *unused)
{
	(void)unused;
	while (!has_ended(request)) {
		if (!drive(request, SIGNAL_CHECK_NS) || PyErr_CheckSignals())
			return NULL;
	}
	if (request->listed) {
		unlist(request);
		release_memory(request);
		Py_DECREF((PyObject *)request);
	}
	if (request->status)
		return raise_error(request->status, request->error ? request->error : strerror(-request->status));
	Py_RETURN_NONE;
}

static PyObject *request_done(struct request *request, PyObject *unused)
{
	(void)unused;
	if (!has_ended(request) && !drive(request, 0))
		return NULL;
	return PyBool_FromLong(has_ended(request));
}

static PyObject *request_sender(struct request *request, PyObject *unused)
{
	(void)unused;
	return has_ended(request) && !request->status ? PyLong_FromLong(request->sender) : Py_BuildValue("");
}

/* The buffer protocol: exposes a received tensor, which is valid while the request exists. */
static int request_get_buffer(struct request *request, Py_buffer *buffer, int flags)
{
	static char nothing;
	bool has_data = has_ended(request) && request->status == 0 && request->received;

	return PyBuffer_FillInfo(buffer, (PyObject *)request, has_data ? request->received : &nothing,
	                         has_data ? (Py_ssize_t)request->received_bytes : 0, 0, flags);
}

static PyMethodDef methods[] = {
        {"wait", (PyCFunction)request_wait, METH_NOARGS, NULL},
        {"done", (PyCFunction)request_done, METH_NOARGS, NULL},
        {"sender", (PyCFunction)request_sender, METH_NOARGS, NULL},
        {NULL},
};

static PyType_Slot slots[] = {
        {Py_tp_methods, methods},
        {Py_tp_dealloc, request_free},
        {Py_bf_getbuffer, request_get_buffer},
        {0},
};

PyType_Spec request_spec = {"tillite._core.Request", sizeof(struct request), 0, Py_TPFLAGS_DEFAULT, slots};
