/* Reading a checkpoint into bytearrays, importing a file, and attaching a worker's own state to a job's checkpoints. */
#include "binding.h"

#include <tillite/ps_checkpoint.h>
#include <tillite/ps_checkpoint_files.h>

static PyObject *read_tensor(const struct til_ps_saved *saved, uint32_t table, uint32_t tensor)
{
	size_t bytes = til_ps_saved_tensor(saved, table, tensor)->bytes;
	PyObject *array = PyErr_CheckSignals() ? NULL : PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes);

	if (!array)
		return NULL;

	char *data = PyByteArray_AsString(array);
	PyThreadState *thread = PyEval_SaveThread();
	int status = til_ps_saved_read(saved, table, tensor, data, bytes);

	PyEval_RestoreThread(thread);
	if (status == 0)
		return array;
	Py_DECREF(array);
	return raise_error(status, til_last_error());
}

/* (name, type, row length, values, ids or None) */
static PyObject *read_table(const struct til_ps_saved *saved, uint32_t index)
{
	const struct til_ps_saved_table *table = til_ps_saved_table(saved, index);
	PyObject *values = read_tensor(saved, index, 0);

	if (!values)
		return NULL;
	return Py_BuildValue("siINN", table->options->name, til_ps_saved_tensor(saved, index, 0)->type,
	                     table->options->row_length, values,
	                     table->options->length ? Py_BuildValue("")
	                                            : read_tensor(saved, index, table->tensor_count - 1));
}

PyObject *checkpoint_read(PyObject *module, PyObject *arguments)
{
	struct til_ps_saved *saved;
	const char *path;

	(void)module;
	if (!PyArg_ParseTuple(arguments, "y", &path))
		return NULL;

	int status = til_ps_saved_open(path, 0, &saved);

	if (status)
		return raise_error(status, til_last_error());

	PyObject *tables = PyList_New(0);

	for (uint32_t i = 0; tables && til_ps_saved_table(saved, i); i++) {
		if (til_ps_saved_is_internal(saved, i))
			continue;

		PyObject *table = read_table(saved, i);

		if (!table || PyList_Append(tables, table))
			Py_CLEAR(tables);
		Py_XDECREF(table);
	}
	til_ps_saved_close(saved);
	return tables;
}

PyObject *checkpoint_read_state(PyObject *module, PyObject *arguments)
{
	struct til_ps_saved *saved;
	const char *path;
	unsigned rank;

	(void)module;
	if (!PyArg_ParseTuple(arguments, "yI", &path, &rank))
		return NULL;

	int status = til_ps_saved_open(path, 0, &saved);

	if (status)
		return raise_error(status, til_last_error());

	size_t bytes = til_ps_saved_state_bytes(saved, rank);
	PyObject *array = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes);

	if (array && (status = til_ps_saved_read_state(saved, rank, PyByteArray_AsString(array), bytes))) {
		Py_CLEAR(array);
		raise_error(status, til_last_error());
	}
	til_ps_saved_close(saved);
	return array;
}

/* It is not part of struct job, because a job that closes at exit does so after Python has freed its objects. */
struct saver {
	PyObject *function; /* Returns bytes. NULL once Python is ending. */
	PyObject *latest;
	char *data; /* The bytes of @latest, or NULL if the function raised. */
	Py_ssize_t bytes;
};

static bool call_saver(struct saver *saver)
{
	Py_CLEAR(saver->latest);
	saver->data = NULL;
	saver->latest = PyObject_CallNoArgs(saver->function);
	return saver->latest && !PyBytes_AsStringAndSize(saver->latest, &saver->data, &saver->bytes);
}

/* It runs inside a call that this thread made from Python, which raises any exception when it returns. */
static int save(void *context, const void **state, size_t *bytes)
{
	struct saver *saver = context;

	if (saver->function) {
		PyGILState_STATE gil = PyGILState_Ensure();

		call_saver(saver);
		PyGILState_Release(gil);
	}
	*state = saver->data;
	*bytes = (size_t)saver->bytes;
	return saver->data ? 0 : til_fail(-ECANCELED, "saving its attached state raised an exception");
}

bool saver_finish(struct job *job)
{
	bool saved = !job->saver || call_saver(job->saver);

	if (job->saver)
		job->saver->function = NULL;
	return saved;
}

void saver_free(struct job *job)
{
	if (!job->saver)
		return;
	Py_CLEAR(job->saver->function);
	Py_CLEAR(job->saver->latest);
	free(job->saver);
	job->saver = NULL;
}

/* Every call on a job passes the same function. */
PyObject *job_attach(struct job *job, PyObject *function)
{
	struct nogil nogil;

	if (!job->saver && !(job->saver = calloc(1, sizeof(*job->saver))))
		return PyErr_NoMemory();
	if (!job->saver->function) {
		Py_INCREF(function);
		job->saver->function = function;
	}
	if (!nogil_begin(&nogil, job, false))
		return NULL;
	return nogil_end_with_none(&nogil, til_ps_attach(nogil.ps, save, job->saver));
}

/* (bytes, the rank that saved them) */
PyObject *job_restored_state(struct job *job, PyObject *unused)
{
	struct nogil nogil;
	void *state = NULL;
	size_t bytes = 0;
	int owner = 0;

	(void)unused;
	if (!nogil_begin(&nogil, job, true))
		return NULL;

	PyObject *result = nogil_end(&nogil, til_ps_restored_state(nogil.ps, &state, &bytes, &owner))
	                           ? Py_BuildValue("y#i", state ? (const char *)state : "", (Py_ssize_t)bytes, owner)
	                           : NULL;

	free(state);
	return result;
}

PyObject *job_restored_seed(struct job *job, PyObject *arguments)
{
	struct nogil nogil;
	const char *table;
	uint64_t seed = 0;

	if (!PyArg_ParseTuple(arguments, "s", &table) || !nogil_begin(&nogil, job, true))
		return NULL;

	int status = til_ps_restored_seed(nogil.ps, table, &seed);

	if (!nogil_end(&nogil, status))
		return NULL;
	return status ? PyLong_FromUnsignedLongLong(seed) : Py_BuildValue("");
}

PyObject *job_import(struct job *job, PyObject *arguments)
{
	struct til_ps_table *table;
	const char *path, *name;
	struct nogil nogil;
	int values_only;

	if (!PyArg_ParseTuple(arguments, "O&yzp", table_from_capsule, &table, &path, &name, &values_only) ||
	    !nogil_begin(&nogil, job, true))
		return NULL;
	return nogil_end_with_none(&nogil,
	                           til_ps_import(table, path, name, values_only ? TIL_PS_IMPORT_VALUES_ONLY : 0));
}
