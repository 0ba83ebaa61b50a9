// The bridge's Python module; _bridge.pyi documents it.
#include "bridge.h"

PyObject *bridge_raise_failure;
PyObject *bridge_adopt_handle;
PyObject *bridge_named_tuple;

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *arguments) {
  if (!PyArg_ParseTuple(arguments, "OOO", &bridge_raise_failure, &bridge_adopt_handle,
                        &bridge_named_tuple)) {
    return NULL;
  }
  Py_INCREF(arguments); // keeps the three callables for the life of the process
  return PyLong_FromVoidPtr((void *)&bridge_host);
}

static PyObject *check(PyObject *Py_UNUSED(module), PyObject *status) {
  const long long value = PyLong_AsLongLong(status);
  if (value >= 0) {
    return Py_NewRef(status);
  }
  return PyErr_Occurred() ? NULL : bridge_take(value, Py_None);
}

static PyObject *take(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
  if (count < 1 || count > 2) {
    return PyErr_Format(PyExc_TypeError, "take() needs a reply and at most a wrapper");
  }
  const long long reply = PyLong_AsLongLong(arguments[0]);
  return PyErr_Occurred() ? NULL : bridge_take(reply, count == 2 ? arguments[1] : Py_None);
}

static PyObject *guards_hold(PyObject *Py_UNUSED(module), PyObject *guards) {
  const int holds = bridge_guards_hold(guards);
  return PyErr_Occurred() ? NULL : PyBool_FromLong(holds);
}

static PyObject *next_thread_number(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
  PyThreadState *state = PyThreadState_New(PyInterpreterState_Get());
  if (state == NULL) {
    return PyErr_NoMemory();
  }
  const uint64_t number = PyThreadState_GetID(state);
  PyThreadState_Clear(state);
  PyThreadState_Delete(state);
  return PyLong_FromUnsignedLongLong(number);
}

static PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"check", check, METH_O, NULL},
    {"take", (PyCFunction)(void (*)(void))take, METH_FASTCALL, NULL},
    {"take_typed", (PyCFunction)(void (*)(void))take, METH_FASTCALL, NULL},
    {"consume_capsule", bridge_consume_capsule, METH_VARARGS, NULL},
    {"call_then_clean_up", bridge_call_then_clean_up, METH_VARARGS, NULL},
    {"gather_planned", bridge_gather_planned, METH_O, NULL},
    {"guards_hold", guards_hold, METH_O, NULL},
    {"read_items", (PyCFunction)(void (*)(void))bridge_read_items, METH_FASTCALL, NULL},
    {"index_table", bridge_index_table, METH_O, NULL},
    {"look_up", (PyCFunction)(void (*)(void))bridge_look_up, METH_FASTCALL, NULL},
    {"next_thread_number", next_thread_number, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_bridge", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__bridge(void) { return PyModule_Create(&definition); }
