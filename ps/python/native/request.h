/* What the methods that start a request share. */
#ifndef PYTHON_REQUEST_H
#define PYTHON_REQUEST_H

#include "binding.h"

#include <stdatomic.h>

#define MAX_BUFFERS 3

struct request {
	PyObject ob_base;
	struct job *job;
	TAILQ_ENTRY(request) link;
	bool listed;
	Py_buffer buffers[MAX_BUFFERS];
	PyObject *arguments; /* They keep alive the tensors that were given by address. */
	struct til_ps_how how;
	void *received;
	size_t received_bytes;
	int sender;
	/* Written by the completion, on any thread, before `ended`. */
	int status;
	char *error;
	atomic_bool ended;
};

enum {
	VALUES,
	RESULT,
	IDS
};

/* What every start_ method takes after its own arguments. */
struct start {
	PyObject *memory[MAX_BUFFERS];
	int priority;
	unsigned long long timeout_ns;
	struct nogil nogil;
};

/* Before the library's call: make the request, hold its memory and release the GIL. NULL with an exception. */
struct request *prepare(struct job *job, PyObject *arguments, struct start *start);
/* After that call has returned @status: take the GIL back, and return the request, or NULL with an exception. */
PyObject *launched(struct start *start, struct request *request, int status);

#endif
