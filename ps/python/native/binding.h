/*
 * The extension module tillite._core: the C interface, call for call. Types and shapes are checked in Python.
 * No library call is made with the GIL held, and no thread of the library's own ever takes it.
 */
#ifndef PYTHON_BINDING_H
#define PYTHON_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <tillite/ps.h>
#include <unistd.h>

struct request;
struct saver;

/* Every member is guarded by the GIL. */
struct job {
	PyObject ob_base;
	struct til_ps *ps; /* NULL once closing has begun. */
	pid_t owner;
	unsigned callers; /* Threads that are using the handle without the GIL. */
	bool abandoned;   /* Closing has begun: waits give up. */
	/* The list holds a reference to each request, which keeps its arrays alive even if Python drops it. */
	TAILQ_HEAD(, request) running;
	size_t running_count, reap_at;
	struct saver *saver; /* Or NULL, if nothing is attached. */
};

/* The state of one call into the library, made without the GIL. */
struct nogil {
	struct job *job;
	struct til_ps *ps;
	PyThreadState *thread;
	uint64_t next_check_ns;
	bool checks_signals;
	bool interrupted; /* An exception is set. */
};

#define SIGNAL_CHECK_NS 50000000

/* Release the GIL. Returns false, with an exception and the GIL, if the job is closed. */
bool nogil_begin(struct nogil *nogil, struct job *job, bool checks_signals);
/* Take the GIL back. Returns false, with an exception, if @status is an error. */
bool nogil_end(struct nogil *nogil, int status);
/* The same, returning None or NULL. */
PyObject *nogil_end_with_none(struct nogil *nogil, int status);
/* @memory is None, an object with a buffer, or (address, bytes, owner). Returns false with an exception. */
bool hold_memory(Py_buffer *buffer, PyObject *memory, bool writable);
/* Raise the tillite.Error for a negative errno, and return NULL. */
PyObject *raise_error(int status, const char *why);

extern PyType_Spec job_spec, request_spec;
extern PyTypeObject *job_type, *request_type;

/* Drop the references to the requests that have ended, or to all of them once the library is closed. */
void requests_reap(struct job *job, bool all);

PyObject *job_open(PyObject *module, PyObject *arguments);
PyObject *job_open_table(struct job *job, PyObject *arguments);
PyObject *job_find_table(struct job *job, PyObject *arguments);
PyObject *job_set_learning_rate(struct job *job, PyObject *arguments);
PyObject *job_table_address(struct job *job, PyObject *capsule);
PyObject *job_drop_table(struct job *job, PyObject *arguments);
PyObject *job_delete_rows(struct job *job, PyObject *arguments);
PyObject *job_count_rows(struct job *job, PyObject *arguments);
PyObject *job_list_ids(struct job *job, PyObject *arguments);
PyObject *job_start_dense(struct job *job, PyObject *arguments);
PyObject *job_start_rows(struct job *job, PyObject *arguments);
PyObject *job_start_allreduce(struct job *job, PyObject *arguments);
PyObject *job_start_broadcast(struct job *job, PyObject *arguments);
PyObject *job_start_allgather(struct job *job, PyObject *arguments);
PyObject *job_start_send(struct job *job, PyObject *arguments);
PyObject *job_start_receive(struct job *job, PyObject *arguments);

PyObject *job_open_group(struct job *job, PyObject *arguments);
PyObject *job_close_group(struct job *job, PyObject *arguments);
PyObject *job_start_in_group(struct job *job, PyObject *arguments);
PyObject *job_start_alltoall(struct job *job, PyObject *arguments);

/* An O& converter from what Job.open_table() returned. */
int table_from_capsule(PyObject *capsule, void *table);

PyObject *checkpoint_read(PyObject *module, PyObject *arguments);
PyObject *checkpoint_read_state(PyObject *module, PyObject *arguments);
PyObject *job_import(struct job *job, PyObject *arguments);
PyObject *job_attach(struct job *job, PyObject *function);
PyObject *job_restored_state(struct job *job, PyObject *unused);
PyObject *job_restored_seed(struct job *job, PyObject *arguments);
/* Python is ending before the job is closed: take the attached state a last time. False with an exception. */
bool saver_finish(struct job *job);
/* Once the job is closed. */
void saver_free(struct job *job);

#endif
