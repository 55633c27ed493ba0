/* Queues stretches of OpenCL launches outside the GIL, at once or on a thread. Python supplies OpenCL's
 * functions, so this needs neither its headers nor its library to build. Whatever returns an int here
 * returns the status of the first of them that fails. opencl_launcher.py explains the thread. */
#include <pythread.h>
#include <stdatomic.h>
#include <stdlib.h>

Functions cl;

/* After a failure, the job can be run again, and goes on where it stopped. */
static int run_stretch(uintptr_t queue, Job *job) {
  const Stretch *stretch = job->stretch;
  uintptr_t *table = job->table;
  for (int status = 0; job->times; job->times--, job->launched = 0) {
    const Pair *move = stretch->moves;
    for (size_t n = 0; n < job->launched; n++) move += stretch->launches[n].moves;
    for (; job->launched < stretch->launch_count; job->launched++) {
      const Launch *x = stretch->launches + job->launched;
      for (const Pair *end = move + x->moves; move < end && !status; move++)
        status = cl.clSetKernelArg(x->kernel, move->first, sizeof *table, &table[move->second]);
      if (status || (status = cl.clEnqueueNDRangeKernel(queue, x->kernel, 1, NULL, &x->items, &x->group_size, 0, NULL, NULL)))
        return status;
    }
    for (const Pair *swap = stretch->swaps; swap < stretch->swaps + stretch->swap_count; swap++) {
      uintptr_t first = table[swap->first];
      table[swap->first] = table[swap->second], table[swap->second] = first;
    }
  }
  return 0;
}

int run_fence(uintptr_t queue, Job *job) {
  int status = job->event    ? 0
               : job->buffer ? cl.clEnqueueReadBuffer(queue, job->buffer, 0, 0, job->size, job->landing, 0, NULL, &job->event)
                             : cl.clEnqueueMarkerWithWaitList(queue, 0, NULL, &job->event);
  return status ? status : cl.clFlush(queue);
}

int replay(uintptr_t queue, const Stretch *stretch, uintptr_t *table, size_t times) {
  return run_stretch(queue, &(Job){stretch, table, times});
}

struct Launcher {
  uintptr_t queue;
  Job *first, *last;
  atomic_size_t posted, done;
  atomic_bool woken, closed;
  PyThread_type_lock list, working, turnstile, alarm;
};

static void lock(PyThread_type_lock which) { PyThread_acquire_lock(which, WAIT_LOCK); }

static void wake(Launcher *launcher) {
  if (!atomic_exchange(&launcher->woken, 1)) PyThread_release_lock(launcher->alarm);
}

void post(Launcher *launcher, Job *job) {
  lock(launcher->list);
  *(launcher->first ? &launcher->last->next : &launcher->first) = job;
  launcher->last = job;
  job->ticket = ++launcher->posted;
  PyThread_release_lock(launcher->list);
  wake(launcher);
}

void release_event(Job *job) {
  if (job->event) cl.clReleaseEvent(job->event);
}

size_t jobs_done(Launcher *launcher) { return launcher->done; }

/* Any thread may call this. The turnstile makes two of them take turns, job by job. */
int work_until(Launcher *launcher, size_t count) {
  int status = 0;
  if (count > launcher->posted) count = launcher->posted;
  while (!status && launcher->done < count) {
    lock(launcher->turnstile);
    lock(launcher->working);
    PyThread_release_lock(launcher->turnstile);
    Job *job = launcher->done < count ? launcher->first : NULL;
    if (job && !(status = (job->stretch ? run_stretch : run_fence)(launcher->queue, job))) {
      lock(launcher->list);
      launcher->first = job->next;
      launcher->done++;
      PyThread_release_lock(launcher->list);
    }
    PyThread_release_lock(launcher->working);
  }
  return status;
}

/* A failure is left for whoever next waits, who will meet it again or get past it. */
static void serve(void *argument) {
  Launcher *launcher = argument;
  do {
    lock(launcher->alarm);
    launcher->woken = 0;
    work_until(launcher, SIZE_MAX);
  } while (!launcher->closed);
}

Launcher *new_launcher(uintptr_t queue) {
  Launcher *launcher = malloc(sizeof(Launcher));
  *launcher = (Launcher){queue, .list = PyThread_allocate_lock(), .working = PyThread_allocate_lock(),
                         .turnstile = PyThread_allocate_lock(), .alarm = PyThread_allocate_lock()};
  lock(launcher->alarm);
  PyThread_start_new_thread(serve, launcher); /* If none starts, those who wait do all the work. */
  return launcher;
}

/* Ends the thread, and drops the jobs that are left. The launcher's own few bytes are never freed. */
void close_launcher(Launcher *launcher) {
  lock(launcher->working);
  launcher->done = launcher->posted;
  launcher->closed = 1;
  PyThread_release_lock(launcher->working);
  wake(launcher);
}
