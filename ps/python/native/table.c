/* The blocking calls on tables. */
#include "binding.h"

#include <tillite/ps_reader.h>

#define TABLE_CAPSULE "tillite.table"

int table_from_capsule(PyObject *capsule, void *table)
{
	*(void **)table = PyCapsule_GetPointer(capsule, TABLE_CAPSULE);
	return *(void **)table != NULL;
}

PyObject *job_open_table(struct job *job, PyObject *arguments)
{
	struct til_ps_table_options options = {.size = sizeof(options)};
	struct til_ps_optimizer *optimizer = &options.optimizer;
	struct til_ps_table *table;
	struct nogil nogil;
	int nesterov;

	if (!PyArg_ParseTuple(
	            arguments, "sKIiiII(idd)KK(ipddddddddddd)iIKK", &options.name, &options.length, &options.row_length,
	            &options.type, &options.consistency, &options.staleness, &options.flags, &options.initializer,
	            &options.initial_mean, &options.initial_scale, &options.seed, &options.memory_limit,
	            &optimizer->rule, &nesterov, &optimizer->learning_rate, &optimizer->momentum, &optimizer->dampening,
	            &optimizer->weight_decay, &optimizer->learning_rate_decay, &optimizer->initial_accumulator,
	            &optimizer->beta1, &optimizer->beta2, &optimizer->epsilon, &optimizer->l1, &optimizer->l2,
	            &options.storage, &options.admit_after, &options.admit_memory, &options.expire_after))
		return NULL;
	optimizer->nesterov = nesterov;
	if (!nogil_begin(&nogil, job, true))
		return NULL;

	int status = til_ps_table_open(nogil.ps, &options, &table);
	bool restored = status == 0 && til_ps_table_restored(table);

	if (!nogil_end(&nogil, status))
		return NULL;
	return Py_BuildValue("NN", PyCapsule_New(table, TABLE_CAPSULE, NULL), PyBool_FromLong(restored));
}

/* (handle, type, length, row length) */
PyObject *job_find_table(struct job *job, PyObject *arguments)
{
	unsigned long long wait_ns;
	struct til_ps_table *table;
	struct nogil nogil;
	const char *name;

	if (!PyArg_ParseTuple(arguments, "sK", &name, &wait_ns) || !nogil_begin(&nogil, job, true) ||
	    !nogil_end(&nogil, til_ps_table_find(nogil.ps, name, wait_ns, &table)))
		return NULL;

	const struct til_ps_table_options *options = til_ps_table_describe(table);

	return Py_BuildValue("NiKI", PyCapsule_New(table, TABLE_CAPSULE, NULL), options->type,
	                     (unsigned long long)options->length, options->row_length);
}

PyObject *job_set_learning_rate(struct job *job, PyObject *arguments)
{
	struct til_ps_table *table;
	struct nogil nogil;
	double rate;

	if (!PyArg_ParseTuple(arguments, "O&d", table_from_capsule, &table, &rate) || !nogil_begin(&nogil, job, false))
		return NULL;
	return nogil_end_with_none(&nogil, til_ps_set_learning_rate(table, rate));
}

/* Opening a table again gives the same address, unless it was dropped in between. */
PyObject *job_table_address(struct job *job, PyObject *capsule)
{
	struct til_ps_table *table;

	(void)job;
	return table_from_capsule(capsule, &table) ? PyLong_FromVoidPtr(table) : NULL;
}

PyObject *job_drop_table(struct job *job, PyObject *arguments)
{
	struct til_ps_table *table;
	struct nogil nogil;

	if (!PyArg_ParseTuple(arguments, "O&", table_from_capsule, &table) || !nogil_begin(&nogil, job, true))
		return NULL;
	return nogil_end_with_none(&nogil, til_ps_table_drop(table));
}

PyObject *job_delete_rows(struct job *job, PyObject *arguments)
{
	struct til_ps_table *table;
	PyObject *memory, *result = NULL;
	Py_buffer ids = {0};
	struct nogil nogil;

	if (PyArg_ParseTuple(arguments, "O&O", table_from_capsule, &table, &memory) &&
	    hold_memory(&ids, memory, false) && nogil_begin(&nogil, job, true))
		result = nogil_end_with_none(&nogil, til_ps_delete_rows(table, ids.buf, ids.len / sizeof(uint64_t)));
	PyBuffer_Release(&ids);
	return result;
}

PyObject *job_count_rows(struct job *job, PyObject *arguments)
{
	struct til_ps_table *table;
	struct nogil nogil;
	uint64_t count;

	if (!PyArg_ParseTuple(arguments, "O&", table_from_capsule, &table) || !nogil_begin(&nogil, job, true) ||
	    !nogil_end(&nogil, til_ps_count_rows(table, &count)))
		return NULL;
	return PyLong_FromUnsignedLongLong(count);
}

PyObject *job_list_ids(struct job *job, PyObject *arguments)
{
	struct til_ps_table *table;
	PyObject *array = NULL;
	uint64_t *ids = NULL;
	struct nogil nogil;
	size_t count;

	if (PyArg_ParseTuple(arguments, "O&", table_from_capsule, &table) && nogil_begin(&nogil, job, true) &&
	    nogil_end(&nogil, til_ps_list_ids(table, &ids, &count)))
		array = PyByteArray_FromStringAndSize((const char *)ids, (Py_ssize_t)(count * sizeof(*ids)));
	free(ids);
	return array;
}
