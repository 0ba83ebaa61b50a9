// Reads a batch's entries from a list of indices, such as the one that random_split makes.
#include "bridge.h"

PyObject *bridge_look_up(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                         Py_ssize_t count) {
  if (count != 2 || !PyList_Check(arguments[0]) || !PyBytes_Check(arguments[1])) {
    return PyErr_Format(PyExc_TypeError, "look_up() needs a list and bytes");
  }
  const Py_ssize_t length = PyBytes_Size(arguments[1]) / (Py_ssize_t)sizeof(int64_t);
  PyObject *result = PyBytes_FromStringAndSize(NULL, length * (Py_ssize_t)sizeof(int64_t));
  if (result == NULL) {
    return NULL;
  }
  const int64_t *rows = (const int64_t *)PyBytes_AsString(arguments[1]);
  int64_t *found = (int64_t *)PyBytes_AsString(result);
  // The items are scattered in memory, so all are requested before the first is read.
  for (Py_ssize_t i = 0; i < length; ++i) {
    const PyObject *item = PyList_GetItem(arguments[0], rows[i]);
    __builtin_prefetch(item);
    found[i] = (intptr_t)item;
  }
  int is_plain = 1;
  for (Py_ssize_t i = 0; is_plain && i < length; ++i) {
    PyObject *item = (PyObject *)found[i];
    is_plain = item != NULL && PyLong_CheckExact(item);
    found[i] = is_plain ? PyLong_AsSsize_t(item) : 0;
  }
  if (is_plain && !PyErr_Occurred()) {
    return result;
  }
  PyErr_Clear();
  Py_DECREF(result);
  Py_RETURN_NONE;
}
