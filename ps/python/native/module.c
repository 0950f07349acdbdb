#include "binding.h"

PyTypeObject *job_type, *request_type;

PyObject *raise_error(int status, const char *why)
{
	PyObject *text = PyUnicode_DecodeUTF8(why, (Py_ssize_t)strlen(why), "replace");
	PyObject *errors = text ? PyImport_ImportModule("tillite.errors") : NULL;
	PyObject *error = errors ? PyObject_CallMethod(errors, "from_errno", "iO", -status, text) : NULL;

	if (error)
		PyErr_SetObject((PyObject *)Py_TYPE(error), error);
	Py_XDECREF(error);
	Py_XDECREF(errors);
	Py_XDECREF(text);
	return NULL;
}

static PyObject *parse_size(PyObject *module, PyObject *arguments)
{
	const char *text;
	int64_t bytes;

	(void)module;
	if (!PyArg_ParseTuple(arguments, "s", &text))
		return NULL;
	return til_parse_size(text, &bytes) ? raise_error(-EINVAL, til_last_error()) : PyLong_FromLongLong(bytes);
}

static PyMethodDef functions[] = {
        {"open", job_open, METH_VARARGS, NULL},
        {"parse_size", parse_size, METH_VARARGS, NULL},
        {"read_state", checkpoint_read_state, METH_VARARGS, NULL},
        {"read_checkpoint", checkpoint_read, METH_VARARGS, NULL},
        {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tillite._core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
	job_type = (PyTypeObject *)PyType_FromSpec(&job_spec);
	request_type = job_type ? (PyTypeObject *)PyType_FromSpec(&request_spec) : NULL;

	PyObject *module = request_type ? PyModule_Create(&definition) : NULL;

	if (module && PyModule_AddStringConstant(module, "version", til_version()))
		Py_CLEAR(module);
	return module;
}
