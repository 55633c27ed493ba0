/* Both cffi and launch_loop.c read this. OpenCL's handles are kept as integers. */

typedef struct { uintptr_t kernel; size_t items, group_size, moves; } Launch;
typedef struct { uint32_t first, second; } Pair;
typedef struct {
  uintptr_t queue;
  size_t launch_count, swap_count;
  const Launch *launches;
  const Pair *moves; /* For one launch after another: an argument's number, and its place in the table. */
  const Pair *swaps;
} Stretch;

typedef int (*SetArgument)(uintptr_t kernel, uint32_t number, size_t size, const void *value);
typedef int (*Enqueue)(uintptr_t queue, uintptr_t kernel, uint32_t rank, const size_t *offset, const size_t *items,
                       const size_t *group_size, uint32_t waits, const void *wait_list, void *event);
extern SetArgument set_argument;
extern Enqueue enqueue;

int replay(const Stretch *stretch, uintptr_t *table, size_t times);
