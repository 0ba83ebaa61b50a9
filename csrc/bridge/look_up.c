// Reads a batch's entries from a list of indices, such as the one that random_split makes.
#include "bridge.h"

enum { ROWS_AHEAD = 24 }; // how early an entry is prefetched

// A list's items are scattered in memory. So a table caches each item's value, which is valid while
// the list still holds the same object there. Entries are small, since reading them is what takes
// the time.
typedef struct {
  int32_t item;  // the object's address, as an offset from the table's origin
  int32_t value; // or -1, if either does not fit
} Entry;

typedef struct {
  intptr_t origin;
  Entry entries[];
} Table;

static const intptr_t UNIT = sizeof(void *); // the unit of those offsets

PyObject *const *bridge_items_of(PyObject *list) {
  const BridgeList *known = (const BridgeList *)list;
  const Py_ssize_t last = PyList_Size(list) - 1;
  const int fits = last >= 0 && known->allocated > last && known->allocated <= 4 * last + 16 &&
                   known->items[last] == PyList_GetItem(list, last);
  return fits ? known->items : NULL;
}

// Returns -1, which is not a valid row, for anything but a plain int.
static int64_t value_of(PyObject *item) {
  int overflow;
  return PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : -1;
}

PyObject *bridge_index_table(PyObject *Py_UNUSED(module), PyObject *items) {
  const Py_ssize_t length = PyTuple_Size(items);
  const Py_ssize_t bytes = (Py_ssize_t)sizeof(Table) + length * (Py_ssize_t)sizeof(Entry);
  PyObject *result = length < 0 ? NULL : PyBytes_FromStringAndSize(NULL, bytes);
  if (result == NULL) {
    return NULL;
  }
  Table *table = (Table *)PyBytes_AsString(result);
  table->origin = 0;
  for (Py_ssize_t i = 0; i < length; ++i) {
    PyObject *item = PyTuple_GetItem(items, i);
    const int64_t value = value_of(item);
    if (table->origin == 0 && value > 256) { // smaller ints are static, far from the heap
      table->origin = (intptr_t)item;
    }
    const intptr_t offset = ((intptr_t)item - table->origin) / UNIT;
    const int fits = table->origin != 0 && offset == (int32_t)offset && value == (int32_t)value;
    table->entries[i] = fits ? (Entry){(int32_t)offset, (int32_t)value} : (Entry){0, -1};
  }
  return result;
}

// Returns whether every item is a row number. The table has an entry for each of `rows`.
static int look_up_with(const Table *table, PyObject *const *items, const uint64_t *rows,
                        size_t length, int64_t *restrict found) {
  const intptr_t origin = table->origin;
  int64_t signs = 0;
  for (size_t i = 0; i < length && i < ROWS_AHEAD; ++i) {
    __builtin_prefetch(items + rows[i], 0, 2);
    __builtin_prefetch(table->entries + rows[i], 0, 2);
  }
  for (size_t i = 0; i < length; ++i) {
    if (i + ROWS_AHEAD < length) {
      __builtin_prefetch(items + rows[i + ROWS_AHEAD], 0, 2);
      __builtin_prefetch(table->entries + rows[i + ROWS_AHEAD], 0, 2);
    }
    PyObject *item = items[rows[i]];
    const Entry entry = table->entries[rows[i]];
    found[i] = entry.value;
    if (__builtin_expect(origin + entry.item * UNIT != (intptr_t)item || entry.value < 0, 0)) {
      signs |= found[i] = value_of(item);
    }
  }
  return signs >= 0;
}

static int look_up_plainly(PyObject *const *items, const uint64_t *rows, size_t length,
                           int64_t *found) {
  int64_t signs = 0;
  for (size_t i = 0; i < length; ++i) {
    __builtin_prefetch(items[rows[i]], 0, 2);
  }
  for (size_t i = 0; i < length; ++i) {
    signs |= found[i] = value_of(items[rows[i]]);
  }
  return signs >= 0;
}

PyObject *bridge_look_up(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                         Py_ssize_t count) {
  if (count != 3 || !PyList_Check(arguments[0]) || !PyBytes_Check(arguments[1]) ||
      !PyBytes_Check(arguments[2])) {
    return PyErr_Format(PyExc_TypeError, "look_up() needs a list and two bytes objects");
  }
  PyObject *list = arguments[0];
  const Table *table = (const Table *)PyBytes_AsString(arguments[1]);
  const size_t table_bytes = (size_t)PyBytes_Size(arguments[1]);
  const uint64_t *rows = (const uint64_t *)PyBytes_AsString(arguments[2]);
  const size_t known = table_bytes == 0 ? 0 : (table_bytes - sizeof(Table)) / sizeof(Entry);
  const size_t length = (size_t)PyBytes_Size(arguments[2]) / sizeof(int64_t);
  PyObject *const *items = bridge_items_of(list);
  uint64_t highest = 0;
  for (size_t i = 0; i < length; ++i) {
    highest = rows[i] > highest ? rows[i] : highest;
  }
  if (items == NULL || highest >= (size_t)PyList_Size(list)) {
    Py_RETURN_NONE;
  }
  PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(length * sizeof(int64_t)));
  if (result == NULL) {
    return NULL;
  }
  int64_t *found = (int64_t *)PyBytes_AsString(result);
  if (highest < known ? look_up_with(table, items, rows, length, found)
                      : look_up_plainly(items, rows, length, found)) {
    return result;
  }
  Py_DECREF(result);
  Py_RETURN_NONE;
}
