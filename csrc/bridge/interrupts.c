// A `finally` that Ctrl-C cannot skip. In Python, KeyboardInterrupt can arrive before the block's
// first line.
#include "bridge.h"

enum { kCleanupAttempts = 8 };

// Moves the current exception into `*kept`, chaining the previously kept one as its context.
static void keep_exception(PyObject **kept) {
  PyObject *exception = bridge_host.take_exception();
  if (*kept == exception) {
    Py_DECREF(exception);
    return;
  }
  if (*kept != NULL) {
    PyException_SetContext(exception, *kept);
  }
  *kept = exception;
}

PyObject *bridge_call_then_clean_up(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *cleanup = PyTuple_GetItem(arguments, 0);
  PyObject *function = cleanup == NULL ? NULL : PyTuple_GetItem(arguments, 1);
  PyObject *rest = function == NULL ? NULL : PyTuple_GetSlice(arguments, 2, PY_SSIZE_T_MAX);
  if (rest == NULL) {
    return NULL;
  }
  PyObject *exception = NULL;
  PyObject *result = PyObject_CallObject(function, rest);
  if (result == NULL) {
    keep_exception(&exception);
  }
  PyObject *cleaned = NULL;
  for (int attempt = 0; cleaned == NULL && attempt < kCleanupAttempts; ++attempt) {
    if ((cleaned = PyObject_CallNoArgs(cleanup)) == NULL) {
      keep_exception(&exception);
    }
  }
  Py_XDECREF(cleaned);
  Py_DECREF(rest);
  if (exception == NULL) {
    return result;
  }
  Py_XDECREF(result);
  bridge_host.set_exception(exception);
  Py_DECREF(exception);
  return NULL;
}
