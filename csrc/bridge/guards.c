// Checks that what a plan has read of a dataset is unchanged. `data/guards.py` fills the lists.
#include "bridge.h"

// Steals the reference to `found`, which is NULL after an error.
static int is_same(PyObject *found, PyObject *expected) {
  Py_XDECREF(found);
  return found == expected;
}

static int attribute_holds(PyObject *owner, PyObject *name, PyObject *value) {
  return is_same(PyObject_GetAttr(owner, name), value);
}

static int list_holds(PyObject *list, PyObject *items, PyObject *Py_UNUSED(nothing)) {
  const Py_ssize_t count = PyTuple_Size(items);
  int holds = PyList_Size(list) == count;
  for (Py_ssize_t i = 0; holds && i < count; ++i) {
    holds = PyList_GetItem(list, i) == PyTuple_GetItem(items, i);
  }
  return holds;
}

static int same_result_holds(PyObject *function, PyObject *arguments, PyObject *value) {
  return is_same(PyObject_Call(function, arguments, NULL), value);
}

static int equal_result_holds(PyObject *function, PyObject *arguments, PyObject *value) {
  PyObject *found = PyObject_Call(function, arguments, NULL);
  const int holds = found != NULL && PyObject_RichCompareBool(found, value, Py_EQ) == 1;
  Py_XDECREF(found);
  return holds;
}

typedef int (*Check)(PyObject *, PyObject *, PyObject *);

static const Check CHECKS[] = {attribute_holds, list_holds, same_result_holds, equal_result_holds};

// `guards` has a list of triples for each of the checks. An error counts as a change.
int bridge_guards_hold(PyObject *guards) {
  int holds = 1;
  for (size_t kind = 0; holds && kind < sizeof(CHECKS) / sizeof(Check); ++kind) {
    PyObject *list = PyTuple_GetItem(guards, (Py_ssize_t)kind);
    for (Py_ssize_t i = 0, count = PyList_Size(list); holds && i < count; ++i) {
      PyObject *guard = PyList_GetItem(list, i);
      holds = CHECKS[kind](PyTuple_GetItem(guard, 0), PyTuple_GetItem(guard, 1),
                           PyTuple_GetItem(guard, 2));
    }
  }
  if (!holds && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) {
    PyErr_Clear();
  }
  return holds;
}
