// Reads a batch's numbers or objects out of nested Python lists, tuples and dicts.
#include "bridge.h"

enum { MAX_DEPTH = 8, ROWS_AHEAD = 4 };

// CPython's layout of a float. The stable ABI does not guarantee it, so `has_known_floats` checks
// it.
typedef struct {
  PyObject head;
  double value;
} Float;

static int has_known_floats(void) {
  PyObject *probe = PyFloat_FromDouble(0.1);
  const int fits = probe != NULL && ((Float *)probe)->value == 0.1;
  Py_XDECREF(probe);
  return fits;
}

typedef struct {
  Py_ssize_t depth, shape[MAX_DEPTH];
  PyObject *types[2]; // the types that a number may have
  int are_floats;     // or else integers
  int reads_floats_directly;
  char *out;
} Numbers;

static int read_number(Numbers *numbers, PyObject *item) {
  PyObject *type = (PyObject *)Py_TYPE(item);
  if (type != numbers->types[0] && type != numbers->types[1]) {
    return 0;
  }
  char *out = numbers->out;
  numbers->out += sizeof(int64_t);
  if (!numbers->are_floats) {
    return (*(int64_t *)out = PyLong_AsLongLong(item)) != -1 || !PyErr_Occurred();
  }
  if (numbers->reads_floats_directly && PyFloat_CheckExact(item)) {
    *(double *)out = ((Float *)item)->value;
    return 1;
  }
  return (*(double *)out = PyFloat_AsDouble(item)) != -1 || !PyErr_Occurred();
}

static int read_numbers(Numbers *numbers, PyObject *value, Py_ssize_t axis) {
  if (axis == numbers->depth) {
    return read_number(numbers, value);
  }
  const Py_ssize_t length = numbers->shape[axis];
  const int is_list = PyList_CheckExact(value);
  if (!(is_list || PyTuple_CheckExact(value)) || Py_SIZE(value) != length) {
    return 0;
  }
  PyObject *const *items = is_list ? bridge_items_of(value) : NULL;
  const int is_last = axis + 1 == numbers->depth;
  for (Py_ssize_t i = 0; i < length; ++i) {
    PyObject *item = items     ? items[i]
                     : is_list ? PyList_GetItem(value, i)
                               : PyTuple_GetItem(value, i);
    if (!(is_last ? read_number(numbers, item) : read_numbers(numbers, item, axis + 1))) {
      return 0;
    }
  }
  return 1;
}

// A step is (the type that the container must have, its length, the key to take).
static int follow(PyObject *step, PyObject **found, Py_ssize_t count) {
  PyObject *type = PyTuple_GetItem(step, 0), *key = PyTuple_GetItem(step, 2);
  const Py_ssize_t length = PyLong_AsSsize_t(PyTuple_GetItem(step, 1));
  const int is_dict = type == (PyObject *)&PyDict_Type;
  const Py_ssize_t index = is_dict ? 0 : PyLong_AsSsize_t(key);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject *container = found[i];
    if ((PyObject *)Py_TYPE(container) != type ||
        (is_dict ? PyDict_Size(container) : Py_SIZE(container)) != length) {
      return 0;
    }
    found[i] = is_dict                        ? PyDict_GetItemWithError(container, key)
               : PyList_CheckExact(container) ? PyList_GetItem(container, index)
                                              : PyTuple_GetItem(container, index);
    if (found[i] == NULL) {
      return 0;
    }
    __builtin_prefetch(found[i], 0, 3);
  }
  return 1;
}

// Fills `found` with a borrowed reference to each row's object. The objects are scattered in
// memory, so each level is prefetched before it is read.
static int find(PyObject *root, const uint64_t *rows, PyObject *path, PyObject **found,
                Py_ssize_t count) {
  const int is_list = PyList_CheckExact(root);
  PyObject *const *items = is_list ? bridge_items_of(root) : NULL;
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (rows[i] >= (uint64_t)Py_SIZE(root)) {
      return 0;
    }
    found[i] = items     ? items[rows[i]]
               : is_list ? PyList_GetItem(root, (Py_ssize_t)rows[i])
                         : PyTuple_GetItem(root, (Py_ssize_t)rows[i]);
    __builtin_prefetch(found[i], 0, 3);
  }
  int is_found = 1;
  for (Py_ssize_t i = 0; is_found && i < PyTuple_Size(path); ++i) {
    is_found = follow(PyTuple_GetItem(path, i), found, count);
  }
  return is_found;
}

static PyObject *objects_of(PyObject **found, Py_ssize_t count, PyObject *type) {
  for (Py_ssize_t i = 0; i < count; ++i) {
    if ((PyObject *)Py_TYPE(found[i]) != type) {
      return NULL;
    }
  }
  // Making the list may start the collector, and so run code that drops a borrowed object.
  for (Py_ssize_t i = 0; i < count; ++i) {
    Py_INCREF(found[i]);
  }
  PyObject *list = PyList_New(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (list == NULL) {
      Py_DECREF(found[i]);
    } else {
      PyList_SetItem(list, i, found[i]);
    }
  }
  return list;
}

// A cache line holds eight of a list's pointers, or two numbers that were made one after the other.
static void prefetch_list(PyObject *value, int with_items) {
  const BridgeList *list = (const BridgeList *)value;
  if (!PyList_CheckExact(value) || (with_items && bridge_items_of(value) == NULL)) {
    return;
  }
  const Py_ssize_t length = Py_SIZE(value) < 64 ? Py_SIZE(value) : 64;
  for (Py_ssize_t i = 0; i < length; i += with_items ? 2 : 8) {
    __builtin_prefetch(with_items ? (const void *)list->items[i] : list->items + i, 0, 3);
  }
}

// `form` is (the shape of a row, two types that its numbers may have, whether to give doubles).
static PyObject *numbers_of(PyObject **found, Py_ssize_t count, PyObject *form) {
  PyObject *shape;
  Numbers numbers = {.reads_floats_directly = has_known_floats()};
  if (!PyArg_ParseTuple(form, "O!OOp", &PyTuple_Type, &shape, numbers.types, numbers.types + 1,
                        &numbers.are_floats) ||
      (numbers.depth = PyTuple_Size(shape)) > MAX_DEPTH) {
    return NULL;
  }
  Py_ssize_t bytes = count * (Py_ssize_t)sizeof(int64_t);
  for (Py_ssize_t axis = 0; axis < numbers.depth; ++axis) {
    bytes *= numbers.shape[axis] = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
  }
  PyObject *result = PyByteArray_FromStringAndSize(NULL, bytes);
  numbers.out = result == NULL ? NULL : PyByteArray_AsString(result);
  for (Py_ssize_t i = 0; result != NULL && i < count; ++i) {
    if (numbers.depth > 0 && i + 2 * ROWS_AHEAD < count) {
      prefetch_list(found[i + 2 * ROWS_AHEAD], 0);
      prefetch_list(found[i + ROWS_AHEAD], 1);
    }
    if (!read_numbers(&numbers, found[i], 0)) {
      Py_CLEAR(result);
    }
  }
  return result;
}

PyObject *bridge_read_items(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                            Py_ssize_t given) {
  if (given != 4 || !(PyList_CheckExact(arguments[0]) || PyTuple_CheckExact(arguments[0])) ||
      !PyBytes_Check(arguments[1]) || !PyTuple_Check(arguments[2])) {
    return PyErr_Format(PyExc_TypeError, "read_items() needs a list, bytes, a path and a form");
  }
  const Py_ssize_t count = PyBytes_Size(arguments[1]) / (Py_ssize_t)sizeof(int64_t);
  const uint64_t *rows = (const uint64_t *)PyBytes_AsString(arguments[1]);
  PyObject **found = PyMem_Calloc((size_t)count + 1, sizeof(PyObject *)), *result = NULL;
  if (found == NULL) {
    return PyErr_NoMemory();
  }
  if (find(arguments[0], rows, arguments[2], found, count)) {
    result = PyType_Check(arguments[3]) ? objects_of(found, count, arguments[3])
                                        : numbers_of(found, count, arguments[3]);
  }
  PyMem_Free(found);
  if (result == NULL && !PyErr_Occurred()) {
    PyErr_SetString(PyExc_ValueError, "the rows differ in their types or lengths, or are too few");
  }
  return result;
}
