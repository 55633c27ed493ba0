/* The parts of the PJRT C API, version 0.115, that gingham uses. Both cffi and native.c read this.
 * HEAD stands for the two fields with which every argument structure begins. */

typedef struct { const void *table; int code; size_t size; char *text; } Error;
typedef struct { int64_t handle; size_t partitions, outputs; } Executable;
typedef struct {
  int64_t handle; /* Python's key for the contents. */
  int type; size_t rank; int64_t *dims; size_t bytes;
  void *device; void *memory; bool deleted;
} Buffer;
typedef struct {
  HEAD const char *name; size_t name_size; int type; union { const int64_t *integers; float real; } value; size_t count;
} NamedValue;
typedef struct { HEAD char *code; size_t code_size; const char *format; size_t format_size; } Program;
typedef struct { HEAD void *send; void *receive; size_t sends; size_t receives; int launch_id; const int64_t *kept; size_t kept_count; } ExecuteOptions;
typedef struct { HEAD size_t tiled_size; void *tiled_extension; const int64_t *minor_to_major; size_t rank; } Layout;
typedef struct { int replica; int partition; } LogicalId;

/* Most calls ask one object for one thing, and share these few layouts. */
typedef struct { HEAD void *self; } Self_Args;
typedef struct { HEAD void *self; bool value; } Bool_Args;
typedef struct { HEAD void *self; int value; } Int_Args;
typedef struct { HEAD void *self; size_t value; } Size_Args;
typedef struct { HEAD void *self; void *value; } Pointer_Args;
typedef struct { HEAD void *self; const void *items; size_t count; } List_Args;
typedef struct { HEAD void *self; int id; void *device; } Lookup_Args;
typedef struct { HEAD void *self; size_t count; const void *items; const size_t *sizes; } Ragged_Args;
typedef struct { HEAD void *self; const void *items; size_t count; void *owner; void (*release)(void *); } Owned_Args;
typedef struct { HEAD void *self; void *destination; Buffer *copy; } Copy_Args;

typedef struct { HEAD const NamedValue *items; size_t count; } Plugin_Attributes_Args;
typedef struct { HEAD void *self; void (*callback)(Error *, void *); void *argument; } Event_OnReady_Args;
typedef struct { HEAD void *options[6]; void *client; } Client_Create_Args;
typedef struct { HEAD void *self; const Program *program; const char *options; size_t options_size; Executable *executable; } Client_Compile_Args;
typedef struct { HEAD void *self; int replicas; int partitions; size_t count; int *devices; } Client_DefaultDeviceAssignment_Args;
typedef struct {
  HEAD void *self; const void *data; int type; const int64_t *dims; size_t rank;
  const int64_t *byte_strides; size_t stride_count; int semantics;
  void *device; void *memory; void *layout; void *done; Buffer *buffer;
} Client_BufferFromHostBuffer_Args;
typedef struct { HEAD void *self; size_t count; const NamedValue *items; } DeviceDescription_Attributes_Args;
typedef struct {
  HEAD void *self; int64_t bytes_in_use;
  struct { int64_t value; bool is_set; } peak, allocations, largest, limit, reserved, peak_reserved;
} Device_MemoryStats_Args;
typedef struct { HEAD Executable *self; Program *program; } Executable_OptimizedProgram_Args;
typedef struct {
  HEAD Executable *self; ExecuteOptions *options; Buffer ***arguments; size_t devices; size_t argument_count;
  Buffer ***results; void **done; void *device;
} LoadedExecutable_Execute_Args;
typedef struct {
  HEAD Executable *self; int64_t code, arguments, results, aliased, scratch, on_host[5], peak;
} Executable_GetCompiledMemoryStats_Args;
typedef struct {
  HEAD void *self; const char *content; size_t size; Executable *executable; const char *options; size_t options_size;
} Executable_DeserializeAndLoad_Args;
typedef struct { HEAD Buffer *self; Layout *layout; void *destination; size_t size; void *done; } Buffer_ToHostBuffer_Args;

typedef struct { HEAD int major; int minor; } Version;
typedef struct { HEAD Version version; void *functions[160]; } Api;

typedef struct {
  int (*PyGILState_Ensure)(void);
  void (*PyGILState_Release)(int state);
  int (*Py_AddPendingCall)(int (*function)(void *), void *argument);
  void *(*PyObject_Type)(void *object);
  void (*PyErr_SetObject)(void *type, void *exception);
  void (*Py_DecRef)(void *object);
  unsigned long (*PyThread_get_thread_ident)(void);
} PythonFunctions;
extern PythonFunctions py;

extern Api api;
extern char ready_event;
extern Error *(*python_entry)(int function, void *arguments);
void raise_later(void *exception); /* Takes over a reference. */
void *native_function(const char *name, int number);
Error *new_error(int code, const char *text, size_t size);
Executable *new_executable(Executable like);
void new_buffers(const Buffer *like, size_t count, int64_t first_handle, Buffer **out);
enum Start { STARTED, WORTH_COLLECTING, WRONG_COUNT, DELETED };
enum Start start_call(LoadedExecutable_Execute_Args *a, size_t place, size_t count, int64_t *out);
typedef struct { const Buffer *results; size_t result_count; const int64_t *donated; size_t donated_count; } Outcome;
void end_call(LoadedExecutable_Execute_Args *a, size_t place, const Outcome *outcome, int64_t first_handle);
size_t take_retired(int64_t *out, size_t most);
void release_nothing(void *owner);
