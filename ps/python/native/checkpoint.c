/* Reading a checkpoint's values into bytearrays. */
#include "binding.h"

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
