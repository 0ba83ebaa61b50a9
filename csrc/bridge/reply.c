// Turns the shim's replies into Python values.
#include <string.h>

#include "bridge.h"

typedef struct {
  ts_cell *next;
  PyObject *wrap;
  PyObject *(*torch_wrap)(const void *tensor);
} Reader;

static PyObject *read_value(Reader *reader);

static double as_double(int64_t bits) {
  double number;
  memcpy(&number, &bits, sizeof number);
  return number;
}

static PyObject *read_items(Reader *reader, Py_ssize_t count, int as_list) {
  PyObject *items = as_list ? PyList_New(count) : PyTuple_New(count);
  for (Py_ssize_t i = 0; items != NULL && i < count; ++i) {
    PyObject *item = read_value(reader);
    if (item == NULL || (as_list ? PyList_SetItem : PyTuple_SetItem)(items, i, item) < 0) {
      Py_CLEAR(items);
    }
  }
  return items;
}

static PyObject *read_dict(Reader *reader, Py_ssize_t count) {
  PyObject *dict = PyDict_New();
  for (Py_ssize_t i = 0; dict != NULL && i < count; i += 2) {
    PyObject *key = read_value(reader);
    PyObject *value = key == NULL ? NULL : read_value(reader);
    if (value == NULL || PyDict_SetItem(dict, key, value) < 0) {
      Py_CLEAR(dict);
    }
    Py_XDECREF(key);
    Py_XDECREF(value);
  }
  return dict;
}

static PyObject *call_with(PyObject *callable, PyObject *arguments) {
  PyObject *result = arguments == NULL ? NULL : PyObject_CallObject(callable, arguments);
  Py_XDECREF(arguments);
  return result;
}

static PyObject *read_value(Reader *reader) {
  ts_cell *cell = reader->next++;
  const long long a = cell->a;
  switch (cell->tag) {
  case TS_NONE:
    return Py_NewRef(Py_None);
  case TS_BOOL:
    return PyBool_FromLong(a != 0);
  case TS_INT:
    return PyLong_FromLongLong(a);
  case TS_FLOAT:
    return PyFloat_FromDouble(as_double(a));
  case TS_COMPLEX:
    return PyComplex_FromDoubles(as_double(a), as_double(cell->b));
  case TS_STR:
    return PyUnicode_DecodeUTF8((const char *)a, cell->b, "surrogateescape");
  case TS_BYTES:
    return PyBytes_FromStringAndSize((const char *)a, cell->b);
  case TS_TUPLE:
  case TS_LIST:
    return read_items(reader, a, cell->tag == TS_LIST);
  case TS_DICT:
    return read_dict(reader, a);
  case TS_NAMED_TUPLE:
    return call_with(bridge_named_tuple, read_items(reader, a, 0));
  case TS_TENSOR:
    return reader->torch_wrap != NULL ? reader->torch_wrap((const void *)cell->b)
                                      : PyObject_CallFunction(reader->wrap, "L", a);
  case TS_HANDLE:
    cell->a = 0;
    return PyObject_CallFunction(bridge_adopt_handle, "sL", (const char *)cell->b, a);
  case TS_HOST_OBJECT:
    return Py_NewRef((PyObject *)a);
  case TS_DLPACK:
    cell->a = 0;
    return bridge_new_capsule((void *)a, cell->b != 0);
  default:
    return PyErr_Format(PyExc_SystemError, "unknown reply tag %lld", (long long)cell->tag);
  }
}

PyObject *bridge_take(ts_reply reply, PyObject *wrap) {
  if (reply == -1) {
    return PyErr_NoMemory();
  }
  ts_message *message = (ts_message *)(reply < 0 ? -reply : reply);
  Reader reader = {message->cells, wrap, PyLong_CheckExact(wrap) ? PyLong_AsVoidPtr(wrap) : NULL};
  PyObject *value = read_value(&reader);

  // Freeing the message can run Python code, which must not see a pending exception.
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  message->release(message);
  PyErr_Restore(type, exception, traceback);

  return reply < 0 ? call_with(bridge_raise_failure, value) : value;
}
