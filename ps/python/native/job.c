/* Joining and leaving, and the calls that wait on the scheduler. */
#include "binding.h"

#include <tillite/ps_checkpoint.h>

static _Thread_local struct nogil *current_nogil;

/* til_ps_options.interrupted: take the GIL now and then, to run signal handlers. */
static bool is_interrupted(void *unused)
{
	struct nogil *nogil = current_nogil;

	(void)unused;
	if (!nogil || nogil->interrupted || til_clock_ns() < nogil->next_check_ns)
		return nogil && nogil->interrupted;
	PyEval_RestoreThread(nogil->thread);
	if (nogil->ps && nogil->job->abandoned)
		raise_error(-EBADF, "another thread closed the job");
	nogil->interrupted = PyErr_Occurred() || PyErr_CheckSignals();
	nogil->thread = PyEval_SaveThread();
	nogil->next_check_ns = til_clock_ns() + SIGNAL_CHECK_NS;
	current_nogil = nogil;
	return nogil->interrupted;
}

static void release_gil(struct nogil *nogil)
{
	nogil->job->callers++;
	if (nogil->checks_signals) {
		nogil->next_check_ns = til_clock_ns() + SIGNAL_CHECK_NS;
		current_nogil = nogil;
	}
	nogil->thread = PyEval_SaveThread();
}

bool nogil_begin(struct nogil *nogil, struct job *job, bool checks_signals)
{
	if (!job->ps) {
		raise_error(-EBADF, "the job is closed");
		return false;
	}
	*nogil = (struct nogil){.job = job, .ps = job->ps, .checks_signals = checks_signals};
	current_nogil = NULL;
	release_gil(nogil);
	return true;
}

bool nogil_end(struct nogil *nogil, int status)
{
	current_nogil = NULL;
	PyEval_RestoreThread(nogil->thread);
	nogil->job->callers--;
	/* An attached object's state_dict() may have raised the exception. */
	if (status < 0 && !nogil->interrupted && !PyErr_Occurred())
		raise_error(status, til_last_error());
	return status >= 0 && !nogil->interrupted;
}

PyObject *nogil_end_with_none(struct nogil *nogil, int status)
{
	return nogil_end(nogil, status) ? Py_BuildValue("") : NULL;
}

static struct til_settings *settings_with(PyObject *overrides)
{
	struct til_settings *settings;
	PyObject *name, *value;
	Py_ssize_t position = 0;
	int status = til_settings_load(NULL, NULL, &settings);

	if (status)
		return (void *)raise_error(status, til_last_error());
	while (PyDict_Next(overrides, &position, &name, &value)) {
		const char *name_text, *value_text;

		if (!PyArg_Parse(name, "s", &name_text) || !PyArg_Parse(value, "s", &value_text))
			break;
		status = til_settings_set(settings, name_text, value_text);
		if (status) {
			raise_error(status, til_last_error());
			break;
		}
	}
	if (!PyErr_Occurred())
		return settings;
	til_settings_free(settings);
	return NULL;
}

PyObject *job_open(PyObject *module, PyObject *arguments)
{
	struct til_ps_options options = {.size = sizeof(options), .interrupted = is_interrupted};
	PyObject *overrides;

	(void)module;
	if (!PyArg_ParseTuple(arguments, "O!|I", &PyDict_Type, &overrides, &options.roles))
		return NULL;

	struct til_settings *settings = settings_with(overrides);
	struct job *job = settings ? (struct job *)PyType_GenericAlloc(job_type, 0) : NULL;

	if (job) {
		struct nogil nogil = {.job = job, .checks_signals = true};

		TAILQ_INIT(&job->running);
		job->owner = getpid();
		options.settings = settings;
		release_gil(&nogil);

		int status = til_ps_open(&options, &job->ps);

		if (status == 0 && nogil.interrupted) {
			til_ps_fail(job->ps, "it was interrupted");
			til_ps_close(job->ps);
		}
		if (!nogil_end(&nogil, status))
			Py_CLEAR(job);
	}
	if (settings)
		til_settings_free(settings);
	return (PyObject *)job;
}

/* Returns NULL if the handle is not this process's to close. Other threads have left the library on return. */
static struct til_ps *take_handle(struct job *job)
{
	struct til_ps *ps = job->owner == getpid() ? job->ps : NULL;

	job->ps = NULL;
	job->abandoned = true;
	if (!ps)
		return NULL;
	while (job->callers) {
		PyThreadState *thread = PyEval_SaveThread();

		usleep(1000);
		PyEval_RestoreThread(thread);
	}
	return ps;
}

static PyObject *job_close(struct job *job, PyObject *unused)
{
	struct nogil nogil = {.job = job, .checks_signals = true};

	(void)unused;
	if (current_nogil)
		return raise_error(-EBUSY,
		                   "a signal handler cannot close the job inside one of its calls; raise instead");

	struct til_ps *ps = take_handle(job);

	if (!ps)
		Py_RETURN_NONE;
	release_gil(&nogil);

	PyObject *result = nogil_end_with_none(&nogil, til_ps_close(ps));

	requests_reap(job, true);
	saver_free(job);
	return result;
}

static void close_with_exit_status(int status, void *ps)
{
	char reason[64];

	snprintf(reason, sizeof(reason), "it exited with status %d", status);
	if (status)
		til_ps_fail(ps, reason);
	if (til_ps_close(ps) && !status)
		til_log(TIL_LOG_ERROR, "%s", til_last_error());
}

/*
 * Defer closing to a C exit handler, which unlike Python's can see the exit status. After a failure, a normal close
 * could wait for peers that will never finish.
 */
static PyObject *job_close_at_exit(struct job *job, PyObject *unused)
{
	struct til_ps *ps = take_handle(job);

	(void)unused;
	if (ps)
		on_exit(close_with_exit_status, ps);
	if (ps && !saver_finish(job))
		return NULL;
	Py_RETURN_NONE;
}

static PyObject *give_reason(struct job *job, PyObject *arguments, void (*call)(struct til_ps *ps, const char *reason))
{
	struct nogil nogil;
	const char *reason;

	if (!PyArg_ParseTuple(arguments, "s", &reason))
		return NULL;
	if (!job->ps || job->owner != getpid())
		Py_RETURN_NONE;
	if (!nogil_begin(&nogil, job, false))
		return NULL;
	call(nogil.ps, reason);
	return nogil_end_with_none(&nogil, 0);
}

static PyObject *job_abort(struct job *job, PyObject *arguments)
{
	return give_reason(job, arguments, til_ps_abort);
}

static PyObject *job_fail(struct job *job, PyObject *arguments)
{
	return give_reason(job, arguments, til_ps_fail);
}

static PyObject *job_place(struct job *job, PyObject *unused)
{
	const void *position = NULL;

	(void)unused;
	if (!job->ps)
		return raise_error(-EBADF, "the job is closed");

	size_t bytes = til_ps_restored_position(job->ps, &position);

	return Py_BuildValue("iiiy#", til_ps_rank(job->ps), til_ps_worker_count(job->ps), til_ps_server_count(job->ps),
	                     bytes ? position : NULL, (Py_ssize_t)bytes);
}

static PyObject *job_latency(struct job *job, PyObject *arguments)
{
	double quantile;

	if (!PyArg_ParseTuple(arguments, "d", &quantile))
		return NULL;
	if (!job->ps)
		return raise_error(-EBADF, "the job is closed");
	return PyLong_FromUnsignedLongLong(til_histogram_quantile(til_ps_latency(job->ps), quantile));
}

static PyObject *run(struct job *job, int (*call)(struct til_ps *ps))
{
	struct nogil nogil;

	return nogil_begin(&nogil, job, true) ? nogil_end_with_none(&nogil, call(nogil.ps)) : NULL;
}

static PyObject *job_barrier(struct job *job, PyObject *unused)
{
	(void)unused;
	return run(job, til_ps_barrier);
}

static PyObject *job_checkpoint(struct job *job, PyObject *unused)
{
	(void)unused;
	return run(job, til_ps_checkpoint);
}

static PyObject *job_checkpoint_begin(struct job *job, PyObject *unused)
{
	(void)unused;
	return run(job, til_ps_checkpoint_begin);
}

static PyObject *job_checkpoint_wait(struct job *job, PyObject *unused)
{
	(void)unused;
	return run(job, til_ps_checkpoint_wait);
}

static PyObject *job_step(struct job *job, PyObject *arguments)
{
	struct nogil nogil;
	const char *position;
	Py_ssize_t bytes;

	if (!PyArg_ParseTuple(arguments, "y#", &position, &bytes) || !nogil_begin(&nogil, job, true))
		return NULL;
	return nogil_end_with_none(&nogil, til_ps_step(nogil.ps, position, (size_t)bytes));
}

static PyObject *job_register(struct job *job, PyObject *arguments)
{
	unsigned long long address, bytes;
	struct nogil nogil;

	if (!PyArg_ParseTuple(arguments, "KK", &address, &bytes) || !nogil_begin(&nogil, job, false))
		return NULL;
	return nogil_end_with_none(&nogil, til_ps_register(nogil.ps, (void *)(uintptr_t)address, bytes, 0, -1));
}

static PyObject *job_unregister(struct job *job, PyObject *arguments)
{
	unsigned long long address;
	struct nogil nogil;

	if (!PyArg_ParseTuple(arguments, "K", &address) || !nogil_begin(&nogil, job, false))
		return NULL;
	return nogil_end_with_none(&nogil, til_ps_unregister(nogil.ps, (void *)(uintptr_t)address));
}

static PyMethodDef methods[] = {
        {"close", (PyCFunction)job_close, METH_NOARGS, NULL},
        {"close_at_exit", (PyCFunction)job_close_at_exit, METH_NOARGS, NULL},
        {"abort", (PyCFunction)job_abort, METH_VARARGS, NULL},
        {"fail", (PyCFunction)job_fail, METH_VARARGS, NULL},
        {"place", (PyCFunction)job_place, METH_NOARGS, NULL},
        {"latency", (PyCFunction)job_latency, METH_VARARGS, NULL},
        {"barrier", (PyCFunction)job_barrier, METH_NOARGS, NULL},
        {"step", (PyCFunction)job_step, METH_VARARGS, NULL},
        {"attach", (PyCFunction)job_attach, METH_O, NULL},
        {"restored_state", (PyCFunction)job_restored_state, METH_NOARGS, NULL},
        {"restored_seed", (PyCFunction)job_restored_seed, METH_VARARGS, NULL},
        {"checkpoint", (PyCFunction)job_checkpoint, METH_NOARGS, NULL},
        {"checkpoint_begin", (PyCFunction)job_checkpoint_begin, METH_NOARGS, NULL},
        {"checkpoint_wait", (PyCFunction)job_checkpoint_wait, METH_NOARGS, NULL},
        {"register", (PyCFunction)job_register, METH_VARARGS, NULL},
        {"unregister", (PyCFunction)job_unregister, METH_VARARGS, NULL},
        {"open_table", (PyCFunction)job_open_table, METH_VARARGS, NULL},
        {"find_table", (PyCFunction)job_find_table, METH_VARARGS, NULL},
        {"set_learning_rate", (PyCFunction)job_set_learning_rate, METH_VARARGS, NULL},
        {"table_address", (PyCFunction)job_table_address, METH_O, NULL},
        {"import_file", (PyCFunction)job_import, METH_VARARGS, NULL},
        {"drop_table", (PyCFunction)job_drop_table, METH_VARARGS, NULL},
        {"delete_rows", (PyCFunction)job_delete_rows, METH_VARARGS, NULL},
        {"count_rows", (PyCFunction)job_count_rows, METH_VARARGS, NULL},
        {"list_ids", (PyCFunction)job_list_ids, METH_VARARGS, NULL},
        {"start_dense", (PyCFunction)job_start_dense, METH_VARARGS, NULL},
        {"start_rows", (PyCFunction)job_start_rows, METH_VARARGS, NULL},
        {"start_allreduce", (PyCFunction)job_start_allreduce, METH_VARARGS, NULL},
        {"start_broadcast", (PyCFunction)job_start_broadcast, METH_VARARGS, NULL},
        {"start_allgather", (PyCFunction)job_start_allgather, METH_VARARGS, NULL},
        {"open_group", (PyCFunction)job_open_group, METH_VARARGS, NULL},
        {"close_group", (PyCFunction)job_close_group, METH_VARARGS, NULL},
        {"start_in_group", (PyCFunction)job_start_in_group, METH_VARARGS, NULL},
        {"start_alltoall", (PyCFunction)job_start_alltoall, METH_VARARGS, NULL},
        {"start_send", (PyCFunction)job_start_send, METH_VARARGS, NULL},
        {"start_receive", (PyCFunction)job_start_receive, METH_VARARGS, NULL},
        {NULL},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};

PyType_Spec job_spec = {"tillite._core.Job", sizeof(struct job), 0, Py_TPFLAGS_DEFAULT, slots};
