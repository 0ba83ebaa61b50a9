// DLPack capsules. Only the position of each struct's deleter matters here.
#include "bridge.h"

typedef struct Legacy {
  struct {
    void *data;
    int32_t device[2];
    int32_t ndim;
    uint32_t dtype;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
  } tensor;
  void *context;
  void (*deleter)(struct Legacy *);
} Legacy;

typedef struct Versioned {
  uint32_t version[2];
  void *context;
  void (*deleter)(struct Versioned *);
} Versioned;

static const char legacy_name[] = "dltensor";
static const char versioned_name[] = "dltensor_versioned";

// A consumer renames the capsule and takes over the tensor.
static void delete_unconsumed(PyObject *capsule) {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  if (PyCapsule_IsValid(capsule, legacy_name)) {
    Legacy *managed = PyCapsule_GetPointer(capsule, legacy_name);
    managed->deleter(managed);
  } else if (PyCapsule_IsValid(capsule, versioned_name)) {
    Versioned *managed = PyCapsule_GetPointer(capsule, versioned_name);
    managed->deleter(managed);
  }
  PyErr_Restore(type, exception, traceback);
}

PyObject *bridge_new_capsule(void *managed, int versioned) {
  return PyCapsule_New(managed, versioned ? versioned_name : legacy_name, delete_unconsumed);
}

PyObject *bridge_consume_capsule(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *capsule, *consumer;
  if (!PyArg_ParseTuple(arguments, "OO", &capsule, &consumer)) {
    return NULL;
  }
  const int versioned = PyCapsule_IsValid(capsule, versioned_name);
  const char *name = versioned ? versioned_name : legacy_name;
  if (!PyCapsule_IsValid(capsule, name)) {
    return PyErr_Format(PyExc_TypeError, "expected an unused DLPack capsule, got %R", capsule);
  }
  void *managed = PyCapsule_GetPointer(capsule, name);
  PyCapsule_SetName(capsule, versioned ? "used_dltensor_versioned" : "used_dltensor");
  PyObject *status = PyObject_CallFunction(consumer, "Ki", (unsigned long long)managed, versioned);
  if (status != NULL && PyLong_AsLongLong(status) < 0) {
    PyCapsule_SetName(capsule, name);
  }
  return status;
}
