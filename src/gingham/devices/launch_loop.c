/* Queues a stretch of OpenCL launches, outside the GIL. Python supplies the two functions, so this
 * needs neither OpenCL's headers nor its library to build. */

SetArgument set_argument;
Enqueue enqueue;

/* Returns OpenCL's status for the first call that fails. */
int replay(const Stretch *stretch, uintptr_t *table, size_t times) {
  int status = 0;
  while (times--) {
    const Pair *move = stretch->moves;
    for (const Launch *x = stretch->launches; x < stretch->launches + stretch->launch_count; x++) {
      for (const Pair *end = move + x->moves; move < end && !status; move++)
        status = set_argument(x->kernel, move->first, sizeof *table, &table[move->second]);
      if (status || (status = enqueue(stretch->queue, x->kernel, 1, NULL, &x->items, &x->group_size, 0, NULL, NULL)))
        return status;
    }
    for (const Pair *swap = stretch->swaps; swap < stretch->swaps + stretch->swap_count; swap++) {
      uintptr_t first = table[swap->first];
      table[swap->first] = table[swap->second], table[swap->second] = first;
    }
  }
  return 0;
}
