/* Both cffi and launch_loop.c read this. OpenCL's handles are kept as integers. */

/* `share` is its part of the work that may be submitted at once. */
typedef struct { uintptr_t kernel; size_t offset, items, group_size, moves; float share; } Launch;
typedef struct { uint32_t first, second; } Pair;
typedef struct {
  size_t launch_count, swap_count;
  const Launch *launches;
  const Pair *moves; /* For one launch after another: an argument's number, and its place in the table. */
  const Pair *swaps;
} Stretch;

/* A stretch to queue some number of times, or else a fence: a read, or without a buffer a marker. */
typedef struct Job {
  const Stretch *stretch;
  uintptr_t *table;
  size_t times, launched; /* `launched` counts within the present time. */
  uintptr_t buffer;
  void *landing;
  size_t size;
  uintptr_t event;
  size_t ticket; /* How many jobs must be done for this one to be. */
  struct Job *next;
  float unflushed;
} Job;
typedef struct Launcher Launcher;
typedef struct Watcher Watcher;

typedef struct {
  uintptr_t (*clCreateKernel)(uintptr_t program, const char *name, int *status);
  int (*clReleaseKernel)(uintptr_t kernel);
  int (*clSetKernelArg)(uintptr_t kernel, uint32_t number, size_t size, const void *value);
  int (*clEnqueueNDRangeKernel)(uintptr_t queue, uintptr_t kernel, uint32_t rank, const size_t *offset, const size_t *items,
                                const size_t *group_size, uint32_t waits, const void *wait_list, uintptr_t *event);
  int (*clEnqueueReadBuffer)(uintptr_t queue, uintptr_t buffer, uint32_t blocking, size_t offset, size_t size, void *to,
                             uint32_t waits, const void *wait_list, uintptr_t *event);
  int (*clEnqueueMarkerWithWaitList)(uintptr_t queue, uint32_t waits, const void *wait_list, uintptr_t *event);
  int (*clFlush)(uintptr_t queue);
  int (*clGetEventInfo)(uintptr_t event, uint32_t name, size_t size, void *value, size_t *written);
  int (*clWaitForEvents)(uint32_t count, const uintptr_t *events);
  int (*clReleaseEvent)(uintptr_t event);
} Functions;
extern Functions cl;

typedef void *Lock;
typedef struct {
  Lock (*PyThread_allocate_lock)(void);
  int (*PyThread_acquire_lock_timed)(Lock lock, long long microseconds, int interruptible); /* 1 if it did. */
  void (*PyThread_release_lock)(Lock lock);
  unsigned long (*PyThread_start_new_thread)(void (*function)(void *), void *argument);
} PythonFunctions;
extern PythonFunctions py;

int replay(uintptr_t queue, const Stretch *stretch, uintptr_t *table, size_t times);
int run_fence(uintptr_t queue, Job *job);
Launcher *new_launcher(uintptr_t queue);
void close_launcher(Launcher *launcher);
void post(Launcher *launcher, Job *job);
void release_event(Job *job);
size_t jobs_done(Launcher *launcher);

/* How a wait has ended: the status of queueing the jobs, and then that of waiting for the event. */
typedef struct { int queueing, waiting; } Outcome;
int is_ready(Launcher *launcher, const Job *job, Outcome *outcome);
Watcher *new_watcher(Launcher *launcher);
void close_watcher(Watcher *watcher);
void watch(Watcher *watcher, const Job *job, Outcome *outcome);
int is_over(Watcher *watcher, size_t spins, long long microseconds);
