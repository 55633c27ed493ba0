/* Queues stretches of OpenCL launches outside the GIL, at once or on a thread. Python supplies OpenCL's
 * functions, so this needs neither its headers nor its library to build. Whatever returns an int here
 * returns the status of the first of them that fails. opencl_launcher.py explains the thread. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "launch_loop.h"

Functions cl;
PythonFunctions py;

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
      if (status || (status = cl.clEnqueueNDRangeKernel(queue, x->kernel, 1, &x->offset, &x->items, &x->group_size, 0, NULL, NULL)))
        return status;
      /* If this fails, so does the next fence. */
      if ((job->unflushed += x->share) >= 1) cl.clFlush(queue), job->unflushed = 0;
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

static void lock(Lock which) { py.PyThread_acquire_lock_timed(which, -1, 0); }
static void unlock(Lock which) { py.PyThread_release_lock(which); }

static Lock new_locked(void) {
  Lock made = py.PyThread_allocate_lock();
  return lock(made), made;
}

/* What a thread sleeps on. */
typedef struct { Lock bell; atomic_bool rung, closed; } Alarm;

static void ring(Alarm *alarm) {
  if (!atomic_exchange(&alarm->rung, 1)) unlock(alarm->bell);
}

/* Returns whether to go on. */
static int sleep_on(Alarm *alarm) {
  lock(alarm->bell);
  alarm->rung = 0;
  return !alarm->closed;
}

struct Launcher {
  uintptr_t queue;
  Job *first, *last;
  atomic_size_t posted, done;
  Lock list, working, turnstile;
  Alarm alarm;
};

void post(Launcher *launcher, Job *job) {
  lock(launcher->list);
  *(launcher->first ? &launcher->last->next : &launcher->first) = job;
  launcher->last = job;
  job->ticket = ++launcher->posted;
  unlock(launcher->list);
  ring(&launcher->alarm);
}

void release_event(Job *job) {
  if (job->event) cl.clReleaseEvent(job->event);
}

size_t jobs_done(Launcher *launcher) { return launcher->done; }

/* Any thread may call this. The turnstile makes two of them take turns, job by job. */
static int work_until(Launcher *launcher, size_t count) {
  int status = 0;
  if (count > launcher->posted) count = launcher->posted;
  while (!status && launcher->done < count) {
    lock(launcher->turnstile);
    lock(launcher->working);
    unlock(launcher->turnstile);
    Job *job = launcher->done < count ? launcher->first : NULL;
    if (job && !(status = (job->stretch ? run_stretch : run_fence)(launcher->queue, job))) {
      lock(launcher->list);
      launcher->first = job->next;
      launcher->done++;
      unlock(launcher->list);
    }
    unlock(launcher->working);
  }
  return status;
}

/* A failure is left for whoever next waits, who will meet it again or get past it. */
static void serve(void *argument) {
  Launcher *launcher = argument;
  while (sleep_on(&launcher->alarm)) work_until(launcher, SIZE_MAX);
}

Launcher *new_launcher(uintptr_t queue) {
  Launcher *launcher = malloc(sizeof(Launcher));
  *launcher = (Launcher){queue, .list = py.PyThread_allocate_lock(), .working = py.PyThread_allocate_lock(),
                         .turnstile = py.PyThread_allocate_lock(), .alarm = {new_locked()}};
  py.PyThread_start_new_thread(serve, launcher); /* If none starts, those who wait do all the work. */
  return launcher;
}

/* Ends the thread, and drops the jobs that are left. The launcher's own few bytes are never freed. */
void close_launcher(Launcher *launcher) {
  lock(launcher->working);
  launcher->done = launcher->posted;
  launcher->alarm.closed = 1;
  unlock(launcher->working);
  ring(&launcher->alarm);
}

static void wait_for(Launcher *launcher, const Job *job, Outcome *outcome) {
  outcome->queueing = work_until(launcher, job->ticket);
  if (!outcome->queueing && job->event) outcome->waiting = cl.clWaitForEvents(1, &job->event);
}

/* Waits only if that takes no time. */
int is_ready(Launcher *launcher, const Job *job, Outcome *outcome) {
  enum { EXECUTION_STATUS = 0x11D3 };
  int steps_left = 0;
  if (launcher->done < job->ticket && launcher->done < launcher->posted) return 0;
  if (job->event) cl.clGetEventInfo(job->event, EXECUTION_STATUS, sizeof steps_left, &steps_left, NULL);
  if (steps_left > 0) return 0;
  return wait_for(launcher, job, outcome), 1;
}

/* A thread that waits in the driver, for a caller who must be able to give up. */
struct Watcher {
  Launcher *launcher;
  const Job *job;
  Outcome *outcome;
  Lock end;
  atomic_bool over;
  Alarm alarm;
};

static void keep_watch(void *argument) {
  Watcher *watcher = argument;
  while (sleep_on(&watcher->alarm)) {
    wait_for(watcher->launcher, watcher->job, watcher->outcome);
    unlock(watcher->end);
  }
}

Watcher *new_watcher(Launcher *launcher) {
  Watcher *watcher = malloc(sizeof(Watcher));
  *watcher = (Watcher){launcher, .end = new_locked(), .alarm = {new_locked()}};
  return (long)py.PyThread_start_new_thread(keep_watch, watcher) == -1 ? NULL : watcher;
}

/* As with a launcher, its few bytes stay. */
void close_watcher(Watcher *watcher) { watcher->alarm.closed = 1, ring(&watcher->alarm); }

void watch(Watcher *watcher, const Job *job, Outcome *outcome) {
  watcher->job = job, watcher->outcome = outcome, watcher->over = 0;
  ring(&watcher->alarm);
}

/* It spins at first, since being woken takes as long as several small kernels. */
int is_over(Watcher *watcher, size_t spins, long long microseconds) {
  for (size_t n = 0; n <= spins && !watcher->over; n++)
    if (py.PyThread_acquire_lock_timed(watcher->end, n < spins ? 0 : microseconds, 0) == 1) watcher->over = 1;
  return watcher->over;
}
