// The functions through which the shim uses the Python interpreter.
#include "bridge.h"

static int lock(void) { return (int)PyGILState_Ensure(); }

static void unlock(int token) { PyGILState_Release((PyGILState_STATE)token); }

static void retain(void *object) { Py_IncRef(object); }

static void release(void *object) { Py_DecRef(object); }

static void *take_exception(void) {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback != NULL) {
    PyException_SetTraceback(exception, traceback);
  }
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return exception;
}

static void set_exception(void *exception) {
  PyErr_Restore(PyObject_Type(exception), Py_NewRef((PyObject *)exception),
                PyException_GetTraceback(exception));
}

static void *call(void *callable, ts_reply reply, int *failed) {
  PyObject *arguments = bridge_take(reply, Py_None);
  PyObject *result = arguments == NULL ? NULL : PyObject_CallObject(callable, arguments);
  *failed = result == NULL;
  if (*failed) {
    result = take_exception();
  }
  Py_XDECREF(arguments);
  return result;
}

// The text belongs to the code object, which its running frame keeps alive.
static const char *code_text(PyObject *code, const char *name, PyObject *skipped_prefixes) {
  PyObject *text = PyObject_GetAttrString(code, name);
  int skipped = text == NULL;
  for (Py_ssize_t i = 0; !skipped && skipped_prefixes && i < PyTuple_Size(skipped_prefixes); ++i) {
    skipped =
        PyUnicode_Tailmatch(text, PyTuple_GetItem(skipped_prefixes, i), 0, PY_SSIZE_T_MAX, -1) != 0;
  }
  const char *utf8 = skipped ? NULL : PyUnicode_AsUTF8AndSize(text, NULL);
  Py_XDECREF(text);
  PyErr_Clear();
  return utf8;
}

// Runs no bytecode, so a Ctrl-C cannot be raised and lost in here.
static int locate(void *skipped_prefixes, ts_location *found) {
  PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
  found->file = NULL;
  while (frame != NULL && frame != Py_None && found->file == NULL) {
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    found->file = code_text(code, "co_filename", skipped_prefixes);
    if (found->file != NULL) {
      found->function = code_text(code, "co_name", NULL);
      found->line = PyFrame_GetLineNumber((PyFrameObject *)frame);
    }
    Py_DECREF(code);
    PyObject *caller = PyObject_GetAttrString(frame, "f_back");
    Py_DECREF(frame);
    frame = caller;
  }
  Py_XDECREF(frame);
  PyErr_Clear();
  return found->file != NULL && found->function != NULL;
}

const ts_host bridge_host = {Py_IsInitialized, lock,          unlock, retain, release, call,
                             take_exception,   set_exception, locate};
