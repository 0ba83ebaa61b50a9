// Gathers the next of a pass's planned batches. For a small batch, the same steps in Python would
// take as long as the copying. `data/layout_reader.py` has the same steps in Python, and builds the
// job.
#include "bridge.h"

enum { GUARDS, ROWS, BYTES, PICKS, GATHER, GATHERER, WRAP, PROGRAM, BUILD, FIELDS };

typedef ts_reply (*Gather)(ts_gatherer *, const char *, size_t);

static void *address(PyObject *job, int field) {
  return PyLong_AsVoidPtr(PyTuple_GetItem(job, field));
}

// Steals the reference to `argument`. None stands for a failure, and passes through.
static PyObject *apply(PyObject *function, PyObject *argument) {
  if (argument == NULL || argument == Py_None || function == Py_None) {
    return argument;
  }
  PyObject *result = PyObject_CallFunctionObjArgs(function, argument, NULL);
  Py_DECREF(argument);
  return result;
}

static PyObject *gather(PyObject *job, Py_ssize_t offset) {
  const Py_ssize_t bytes = PyLong_AsSsize_t(PyTuple_GetItem(job, BYTES));
  PyObject *rows = PyBytes_FromStringAndSize((const char *)address(job, ROWS) + offset, bytes);
  PyObject *picks = PyTuple_GetItem(job, PICKS);
  for (Py_ssize_t i = 0, count = PyTuple_Size(picks); i < count; ++i) {
    rows = apply(PyTuple_GetItem(picks, i), rows);
  }
  if (rows == NULL || rows == Py_None) {
    return rows;
  }
  const Gather function = (Gather)(uintptr_t)address(job, GATHER);
  ts_gatherer *gatherer = address(job, GATHERER);
  const char *data = PyBytes_AsString(rows);
  PyThreadState *thread = PyEval_SaveThread();
  const ts_reply reply = function(gatherer, data, (size_t)bytes / sizeof(int64_t));
  PyEval_RestoreThread(thread);
  PyObject *batch = bridge_take(reply, PyTuple_GetItem(job, WRAP));
  PyObject *program = PyTuple_GetItem(job, PROGRAM);
  if (batch != NULL && batch != Py_None && program != Py_None) {
    PyObject *columns = batch;
    batch = PyObject_CallFunctionObjArgs(program, columns, rows, NULL);
    Py_DECREF(columns);
  }
  Py_DECREF(rows);
  return apply(PyTuple_GetItem(job, BUILD), batch);
}

// `planned` is a list: the job, then offsets into its rows. The last offset is the next batch's.
PyObject *bridge_gather_planned(PyObject *Py_UNUSED(module), PyObject *planned) {
  const Py_ssize_t length = PyList_Size(planned);
  PyObject *job = Py_XNewRef(length > 1 ? PyList_GetItem(planned, 0) : NULL), *batch = NULL;
  if (job != NULL && PyTuple_Check(job) && PyTuple_Size(job) >= FIELDS) {
    const Py_ssize_t offset = PyLong_AsSsize_t(PyList_GetItem(planned, length - 1));
    batch = offset >= 0 && bridge_guards_hold(PyTuple_GetItem(job, GUARDS)) ? gather(job, offset)
                                                                            : NULL;
  }
  // Consume the offset only now, and only if no other thread has taken this batch meanwhile.
  const int is_ours = batch != NULL && batch != Py_None && PyList_Size(planned) == length &&
                      PyList_GetItem(planned, 0) == job;
  Py_XDECREF(job);
  if (is_ours && PyList_SetSlice(planned, length - 1, length, NULL) == 0) {
    return batch;
  }
  Py_XDECREF(batch);
  if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
    PyErr_SetNone(PyExc_IndexError);
  }
  return NULL;
}
