/* The PJRT functions that must not enter Python. JAX destroys buffers while an exception is pending
 * and while the interpreter exits, and it asks each buffer and executable for its shape on every call. */
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define HEAD size_t struct_size; void *extension;
#include "pjrt.h"

PythonFunctions py;
Api api;
char ready_event; /* Python waits before it hands out an event, so any other is just an Error. */
Error *(*python_entry)(int function, void *arguments);

/* Errors */

static void destroy_error(Error *error) { free(error); }
static void error_message(Error *error, const char **text, size_t *size) { *text = error->text, *size = error->size; }
static int error_code(Error *error) { return error->code; }
static void no_payloads(Error *error, void *visitor, void *argument) {}
static const struct { size_t size, instance_size; void *extension, *functions[4]; } error_table = {
    sizeof error_table, sizeof(Error), NULL, {destroy_error, error_message, error_code, no_payloads}};

Error *new_error(int code, const char *text, size_t size) {
  Error *error = malloc(sizeof(Error) + size);
  *error = (Error){&error_table, code, size, memcpy(error + 1, text, size)};
  return error;
}

static Error *error_of(Error *event) {
  return (char *)event == &ready_event ? NULL : new_error(event->code, event->text, event->size);
}

/* Handles that JAX is done with wait on this stack, until Python next looks. */

typedef struct Retired { int64_t handle; struct Retired *next; } Retired;
static _Atomic(Retired *) retired;
static atomic_size_t retired_bytes; /* Each counts for a little more, so that small ones add up too. */

static void retire(int64_t handle, size_t bytes) {
  retired_bytes += bytes + (32 << 10);
  Retired *entry = malloc(sizeof(Retired));
  *entry = (Retired){handle, atomic_load(&retired)};
  while (!atomic_compare_exchange_weak(&retired, &entry->next, entry)) {}
}

size_t take_retired(int64_t *out, size_t most) {
  size_t count = 0;
  retired_bytes = 0;
  for (Retired *entry = atomic_exchange(&retired, NULL), *next; entry; entry = next) {
    if (count < most) out[count++] = entry->handle;
    else retire(entry->handle, 0);
    next = entry->next;
    free(entry);
  }
  return count;
}

Executable *new_executable(Executable like) {
  Executable *executable = malloc(sizeof(Executable));
  *executable = like;
  return executable;
}

void new_buffers(const Buffer *like, size_t count, int64_t first_handle, Buffer **out) {
  for (size_t n = 0; n < count; n++) {
    size_t dims_size = like[n].rank * sizeof(int64_t);
    Buffer *buffer = out[n] = malloc(sizeof(Buffer) + dims_size);
    *buffer = like[n];
    buffer->handle = first_handle + n;
    buffer->dims = (int64_t *)(buffer + 1);
    if (dims_size) memcpy(buffer->dims, like[n].dims, dims_size);
  }
}

/* Fills `out` for the device at `place`. */
enum Start start_call(LoadedExecutable_Execute_Args *a, size_t place, size_t count, int64_t *out) {
  if (a->argument_count != count) return WRONG_COUNT;
  for (size_t n = 0; n < count; n++) {
    if (a->arguments[place][n]->deleted) return DELETED;
    out[n] = a->arguments[place][n]->handle;
  }
  return retired_bytes < 1 << 20 ? STARTED : WORTH_COLLECTING;
}

static void delete_buffer(Buffer *buffer) {
  if (!buffer->deleted) retire(buffer->handle, buffer->bytes);
  buffer->deleted = true;
}

void end_call(LoadedExecutable_Execute_Args *a, size_t place, const Outcome *outcome, int64_t first_handle) {
  new_buffers(outcome->results, outcome->result_count, first_handle, a->results[place]);
  for (size_t n = 0; n < outcome->donated_count; n++) {
    bool kept = false;
    for (size_t k = 0; k < a->options->kept_count; k++) kept |= a->options->kept[k] == outcome->donated[n];
    if (!kept) delete_buffer(a->arguments[place][outcome->donated[n]]);
  }
  if (a->done) a->done[place] = &ready_event;
}

void release_nothing(void *owner) {}

#define NATIVE_FUNCTIONS(F)                                                                        \
  F(Error_Destroy, Self, Error, free(self))                                                        \
  F(Error_Message, List, Error, a->items = self->text; a->count = self->size)                      \
  F(Error_GetCode, Int, Error, a->value = self->code)                                              \
  F(Error_ForEachPayload, Self, void, )                                                            \
  F(Client_Destroy, Self, void, )                                                                  \
  F(Event_Destroy, Self, char, if (self != &ready_event) free(self))                               \
  F(Event_Error, Self, Error, return error_of(self))                                               \
  F(Event_Await, Self, Error, return error_of(self))                                               \
  F(Event_IsReady, Bool, void, a->value = true)                                                    \
  F(Event_OnReady, Event_OnReady, Error, a->callback(error_of(self), a->argument))                 \
  F(Executable_Destroy, Self, Executable, if (self) retire(self->handle, 1 << 20); free(self))     \
  F(LoadedExecutable_Destroy, Self, Executable, if (self) retire(self->handle, 1 << 20); free(self)) \
  F(Executable_NumReplicas, Size, void, a->value = 1)                                              \
  F(Executable_NumPartitions, Size, Executable, a->value = self->partitions)                       \
  F(Executable_NumOutputs, Size, Executable, a->value = self->outputs)                             \
  F(Buffer_Destroy, Self, Buffer, if (self) delete_buffer(self); free(self))                       \
  F(Buffer_Delete, Self, Buffer, delete_buffer(self))                                              \
  F(Buffer_IsDeleted, Bool, Buffer, a->value = self->deleted)                                      \
  F(Buffer_IsOnCpu, Bool, void, a->value = false)                                                  \
  F(Buffer_ElementType, Int, Buffer, a->value = self->type)                                        \
  F(Buffer_Dimensions, List, Buffer, a->items = self->dims; a->count = self->rank)                 \
  F(Buffer_UnpaddedDimensions, List, Buffer, a->items = self->dims; a->count = self->rank)         \
  F(Buffer_DynamicDimensionIndices, List, void, a->items = NULL; a->count = 0)                     \
  F(Buffer_OnDeviceSizeInBytes, Size, Buffer, a->value = self->bytes)                              \
  F(Buffer_UnsafePointer, Pointer, Buffer, a->value = self)                                        \
  F(Buffer_Device, Pointer, Buffer, a->value = self->device)                                       \
  F(Buffer_Memory, Pointer, Buffer, a->value = self->memory)                                       \
  F(Memory_Kind, List, void, a->items = "device"; a->count = 6)

#define DEFINE(name, layout, Type, body)    \
  static Error *name(layout##_Args *a) {    \
    Type *self = (Type *)a->self;           \
    (void)self;                             \
    body;                                   \
    return NULL;                            \
  }
NATIVE_FUNCTIONS(DEFINE)

/* An interruption cannot be raised through JAX's C++. Python hands it over, and the interpreter
 * raises it in the first Python code that runs once this call has returned. */
static _Atomic(void *) interruption;
static atomic_ulong main_thread;

void raise_later(void *exception) { main_thread = py.PyThread_get_thread_ident(), interruption = exception; }

static int raise_now(void *exception) {
  void *type = py.PyObject_Type(exception);
  py.PyErr_SetObject(type, exception);
  py.Py_DecRef(type), py.Py_DecRef(exception);
  return -1;
}

static Error *enter_python(int function, void *arguments) {
  Error *error = python_entry(function, arguments);
  if (interruption && py.PyThread_get_thread_ident() == main_thread) {
    int state = py.PyGILState_Ensure();
    py.Py_AddPendingCall(raise_now, interruption);
    py.PyGILState_Release(state);
    interruption = NULL;
  }
  return error;
}

#define TEN(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7) F(n##8) F(n##9)
#define EVERY_NUMBER(F) TEN(F, ) TEN(F, 1) TEN(F, 2) TEN(F, 3) TEN(F, 4) TEN(F, 5) TEN(F, 6) TEN(F, 7) \
  TEN(F, 8) TEN(F, 9) TEN(F, 10) TEN(F, 11) TEN(F, 12) TEN(F, 13) TEN(F, 14) TEN(F, 15)
#define FORWARD(n) static Error *forward_##n(void *arguments) { return enter_python(n, arguments); }
#define FORWARDER(n) forward_##n,
#define MATCH(wanted, ...) if (!strcmp(name, #wanted)) return wanted;
EVERY_NUMBER(FORWARD)

/* The function of that name in this file, or else one that passes `number` to Python. */
void *native_function(const char *name, int number) {
  static void *const forwarders[] = {EVERY_NUMBER(FORWARDER)};
  NATIVE_FUNCTIONS(MATCH)
  return forwarders[number];
}
