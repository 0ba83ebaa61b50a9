// The bridge does what cffi cannot: work that needs the GIL and Python's C API. It links no torch.
#pragma once

#include <Python.h>

#include "../torchshim.h"

// Python callables that `configure` in module.c sets.
extern PyObject *bridge_raise_failure; // (kind, message, detail) -> raises
extern PyObject *bridge_adopt_handle;  // (class name, address) -> wrapper
extern PyObject *bridge_named_tuple;   // (name, fields, values) -> tuple

extern const ts_host bridge_host;

// Converts and frees a reply, or raises its failure. `wrap` turns a tensor into a Python object: it
// is a callable that takes a TensorImpl address, or the address of torch's THPVariable_Wrap.
PyObject *bridge_take(ts_reply reply, PyObject *wrap);

PyObject *bridge_new_capsule(void *managed, int versioned);
PyObject *bridge_consume_capsule(PyObject *module, PyObject *arguments);

// CPython's layout of a list. The stable ABI does not guarantee it, so `bridge_items_of` checks it.
typedef struct {
  PyVarObject head;
  PyObject **items;
  Py_ssize_t allocated;
} BridgeList;

// A list's array of items, or NULL if the list is empty or has an unexpected layout. Calling
// PyList_GetItem for each item would measurably slow a small batch.
PyObject *const *bridge_items_of(PyObject *list);

int bridge_guards_hold(PyObject *guards);
PyObject *bridge_read_items(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *bridge_gather_planned(PyObject *module, PyObject *planned);
PyObject *bridge_index_table(PyObject *module, PyObject *items);
PyObject *bridge_look_up(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

PyObject *bridge_call_then_clean_up(PyObject *module, PyObject *arguments);
