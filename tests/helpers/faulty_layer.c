/* An OpenCL layer that makes a healthy driver faulty, below gingham and unknown to it.
 * Each fault is off until its FAULT_* variable is set. It declares the little of OpenCL that it
 * needs, so that it builds without any headers. */
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEVICE_INFO = 3, CREATE_PROGRAM = 26, WAIT = 41, FINISH = 47, WRITE = 49, LAUNCH = 59, ENTRIES = 149 };
enum { DEVICE_TYPE = 0x1000, DRIVER_VERSION = 0x102d, GPU = 4, OUT_OF_RESOURCES = -5 };
static void *layer[ENTRIES];
static void *const *driver;
static atomic_long in_flight, overlapped;
#define REAL(entry, function) ((__typeof__(function) *)driver[entry])

static long number(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }
static int mentions(const char *source, const char *name) { return getenv(name) && strstr(source, getenv(name)); }

static void *create_program(void *context, unsigned count, const char **texts, const size_t *sizes, int *error) {
  const char *parts[] = {getenv("FAULT_PRELUDE") ? getenv("FAULT_PRELUDE") : "\n", texts[0]};
  if (mentions(texts[0], "FAULT_CRASH_ON")) raise(SIGKILL);
  while (mentions(texts[0], "FAULT_HANG_ON")) sleep(1);
  return REAL(CREATE_PROGRAM, create_program)(context, 2, parts, NULL, error);
}

static int launch(void *queue, void *kernel, unsigned rank, const size_t *offset, const size_t *global,
                  const size_t *local, unsigned waits, const void *list, void *event) {
  long every = number("FAULT_RACE_EVERY");
  size_t items = global[0];
  if (number("FAULT_FULL")) return OUT_OF_RESOURCES;
  if (items > local[0] && number("FAULT_SIGNAL_AT_LAUNCH")) raise(number("FAULT_SIGNAL_AT_LAUNCH"));
  if (items > local[0] && number("FAULT_TAIL")) items -= local[0];
  if (in_flight++ && every && ++overlapped % every == 0) return 0;
  return REAL(LAUNCH, launch)(queue, kernel, rank, offset, &items, local, waits, list, event);
}

static int finish(void *queue) { return in_flight = 0, REAL(FINISH, finish)(queue); }
static int wait_for(unsigned count, const void *events) { return in_flight = 0, REAL(WAIT, wait_for)(count, events); }

static int write_buffer(void *queue, void *buffer, unsigned blocking, size_t offset, size_t size, const char *host,
                        unsigned waits, const void *list, void *event) {
  if (!number("FAULT_UPLOAD_FROM") || size < number("FAULT_UPLOAD_FROM"))
    return REAL(WRITE, write_buffer)(queue, buffer, blocking, offset, size, host, waits, list, event);
  char *copy = memcpy(malloc(size), host, size);
  copy[size - 1] ^= 0x40;
  int status = REAL(WRITE, write_buffer)(queue, buffer, 1, offset, size, copy, waits, list, event);
  free(copy);
  return status;
}

static int device_info(void *device, unsigned name, size_t size, void *value, size_t *written) {
  int status = REAL(DEVICE_INFO, device_info)(device, name, size, value, written);
  if (!status && value && name == DEVICE_TYPE && number("FAULT_POSE_AS_GPU")) *(uint64_t *)value = GPU;
  if (!status && value && name == DRIVER_VERSION && number("FAULT_NEW_DRIVER")) *(char *)value = 'x';
  return status;
}

int clGetLayerInfo(unsigned name, size_t size, unsigned *value, size_t *written) {
  if (name != 0x4240) return -30;
  if (value) *value = 100;
  if (written) *written = sizeof *value;
  return 0;
}

int clInitLayer(unsigned entries, void *const *target, unsigned *count, void ***table) {
  driver = target;
  layer[DEVICE_INFO] = device_info, layer[CREATE_PROGRAM] = create_program, layer[LAUNCH] = launch;
  layer[WAIT] = wait_for, layer[FINISH] = finish, layer[WRITE] = write_buffer;
  *count = ENTRIES, *table = layer;
  return 0;
}

int clInitLayerWithProperties(unsigned entries, void *const *target, unsigned *count, void ***table, const void *properties) {
  return clInitLayer(entries, target, count, table);
}

int clDeinitLayer(void) { return 0; }
