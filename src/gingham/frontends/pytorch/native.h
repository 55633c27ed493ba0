/* Both cffi and native.c read this. */

typedef struct PyObject *Object;
enum { MOST_AXES = 16 };

typedef struct {
  void (*Py_IncRef)(Object x);
  void (*Py_DecRef)(Object x);
  Object (*PyObject_Type)(Object x);
  int (*PyType_IsSubtype)(Object type, Object base);
  Object (*PyObject_GetAttr)(Object x, Object name);
  int (*PyObject_SetAttr)(Object x, Object name, Object value);
  Object (*PyObject_Call)(Object function, Object arguments, Object options);
  Object (*PyObject_CallFunctionObjArgs)(Object function, ...);
  Object (*PyObject_CallMethodObjArgs)(Object x, Object name, ...);
  int (*PyObject_RichCompareBool)(Object a, Object b, int comparison);
  intptr_t (*PyObject_Size)(Object x);
  Object (*PySequence_GetItem)(Object sequence, intptr_t place);
  Object (*PySequence_InPlaceConcat)(Object list, Object more);
  Object (*PyTuple_GetItem)(Object tuple, intptr_t place);
  Object (*PyTuple_Pack)(intptr_t count, ...);
  Object (*PyList_New)(intptr_t count);
  Object (*PyList_GetItem)(Object list, intptr_t place);
  int (*PyList_SetItem)(Object list, intptr_t place, Object stolen);
  int (*PyList_Append)(Object list, Object x);
  Object (*PyList_AsTuple)(Object list);
  Object (*PyDict_GetItem)(Object dict, Object key);
  int (*PyDict_SetItem)(Object dict, Object key, Object value);
  int (*PyDict_Next)(Object dict, intptr_t *place, Object *key, Object *value);
  int (*PySet_Add)(Object set, Object x);
  Object (*PyLong_FromLongLong)(long long n);
  int (*PySet_Contains)(Object set, Object x);
  intptr_t (*PyObject_Hash)(Object x);
  long long (*PyLong_AsLongLong)(Object n);
  double (*PyFloat_AsDouble)(Object x);
  Object (*PyWeakref_NewRef)(Object x, Object callback);
  Object (*PyBytes_FromStringAndSize)(const char *bytes, intptr_t count);
  void *(*PyMem_Realloc)(void *memory, size_t size);
  void (*PyMem_Free)(void *memory);
  Object (*PyErr_NoMemory)(void);
  int (*PyGC_Disable)(void);
  int (*PyGC_Enable)(void);
  Object (*PyErr_Occurred)(void);
  int (*PyErr_ExceptionMatches)(Object type);
  void (*PyErr_Clear)(void);
  void (*PyErr_Fetch)(Object *type, Object *value, Object *traceback);
  void (*PyErr_Restore)(Object type, Object value, Object traceback);
  int (*PyErr_SetInterruptEx)(int number);
} PythonFunctions;
extern PythonFunctions py;

/* DLPack's structures, and the table of functions that it has each framework offer. */
typedef struct {
  uintptr_t address;
  int32_t device, index, rank;
  uint32_t type;
  int64_t *shape, *strides;
  uint64_t offset;
} PlainTensor;
typedef struct { uint32_t version[2]; void *owner, *deleter; uint64_t flags; PlainTensor plain; } ManagedTensor;
typedef struct {
  uint32_t version[2];
  void *older, *allocate, *share;
  int (*to_python)(ManagedTensor *tensor, Object *made);
  int (*from_python)(Object x, PlainTensor *found);
} Exchange;
extern Exchange *exchange;

/* Each is its own name as a string. */
typedef struct {
  Object untyped_storage, cell, storage_offset, is_neg;
  Object nbytes, allocation, tape, slot, loss, mirror, ref, results, writes, pack;
  Object mark, inputs, site, by, _cells, _written, _scaled, _fields, _numbers, _nodes, following, repeat, seen;
  Object lock, acquire, release, _tape, _is_busy, _is_scaling, authorship;
} Names;
extern Names name;

/* The modules that use a function supply what it needs. */
typedef struct {
  Object none, no, yes, list, tuple, real, whole, known_by_hash, exception, tensor;
  Object dlpack_codes, next_address, make_slowly;
  Object cell_type, dead, sequence_number, recorder, current, views, reinterpret;
  Object device_type, answer;
} Given;
extern Given given;

typedef struct { const char *name; void *function; int flags; const char *doc; } Method;
extern Method methods[7];

extern int askers;
extern char deferred[128]; /* By the number of the signal. The first says whether there is any. */
extern Object put_aside[3];
