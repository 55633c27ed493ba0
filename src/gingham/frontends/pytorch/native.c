/* The bookkeeping that every operation pays for. `native.py` says what each function takes.
 * Which operations are recorded, and how, is decided in Python alone.
 *
 * After an error, the helpers pass on NULL and do nothing, so a function tests for one only as it returns. */
#include <stddef.h>
#include <stdint.h>

#include "native.h"

PythonFunctions py;
Names name;
Given given;

static void drop(Object *x) { py.Py_DecRef(*x); }
#define OWNED __attribute__((cleanup(drop))) Object
#define AT(tuple, place) py.PyTuple_GetItem(tuple, place)
#define CALL(function, ...) py.PyObject_CallFunctionObjArgs(function, ##__VA_ARGS__, NULL)
enum { EQUAL = 2 };

static Object shared(Object x) { return py.Py_IncRef(x), x; }
static Object result(Object x) { return py.PyErr_Occurred() ? NULL : shared(x); }
static Object get(Object x, Object field) { return x ? py.PyObject_GetAttr(x, field) : NULL; }
static Object ask(Object x, Object method) { return x ? py.PyObject_CallMethodObjArgs(x, method, NULL) : NULL; }
static void set(Object x, Object field, Object value) { if (x && value) py.PyObject_SetAttr(x, field, value); }
static void push(Object list, Object x) { if (list && x) py.PyList_Append(list, x); }
static void give(Object list, Object x) { push(list, x), py.Py_DecRef(x); }
static Object integer(long long n) { return py.PyLong_FromLongLong(n); }
static int has(Object x, Object field, Object value) { OWNED found = get(x, field); return found == value; }

/* New tensors. DLPack is the one way in which torch makes a tensor and its storage, or tells a layout, in one call. */

enum { EXTENSION_DEVICE = 12, COMPLEX = 5, AT_ONCE = 64 };
Exchange *exchange;

static Object tensor_over(Object layout, Object cell) {
  static ManagedTensor structures[AT_ONCE]; /* A dying tensor looks there for a deleter. */
  static unsigned turn;
  Object shape = AT(layout, 0), strides = AT(layout, 1), nbytes = AT(layout, 3);
  Object code = py.PyDict_GetItem(given.dlpack_codes, AT(layout, 2));
  int64_t axes[2][MOST_AXES], rank = py.PyObject_Size(shape);
  set(cell, name.nbytes, nbytes);
  if (!code || rank > MOST_AXES || !py.PyLong_AsLongLong(nbytes)) return CALL(given.make_slowly, layout, cell);
  for (int n = 0; n < rank; n++)
    axes[0][n] = py.PyLong_AsLongLong(AT(shape, n)), axes[1][n] = py.PyLong_AsLongLong(AT(strides, n));
  OWNED address = CALL(given.next_address);
  if (py.PyErr_Occurred()) return NULL;
  ManagedTensor *own = structures + turn++ % AT_ONCE;
  own->version[0] = 1;
  own->plain = (PlainTensor){py.PyLong_AsLongLong(address), EXTENSION_DEVICE, 0, rank, py.PyLong_AsLongLong(code), axes[0], axes[1]};
  OWNED tensor = NULL;
  exchange->to_python(own, &tensor);
  OWNED storage = ask(tensor, name.untyped_storage);
  set(storage, name.cell, cell);
  return result(tensor);
}

static Object new_tensor(Object _, Object layout) {
  OWNED cell = CALL(given.cell_type);
  return cell ? tensor_over(layout, cell) : NULL;
}

/* Adding a step to the tape */

enum { SWEEP_LAG = 64 };

/* The cell takes the tape's next slot, and an earlier slot lets go of its reference if that is dead. */
static Object join(Object refs, Object mark, Object cell) {
  intptr_t count = py.PyObject_Size(refs);
  Object slot = integer(count);
  OWNED ref = cell ? py.PyWeakref_NewRef(cell, NULL) : NULL;
  set(cell, name.tape, mark), set(cell, name.slot, slot), set(cell, name.ref, ref), push(refs, ref);
  OWNED earlier = count < SWEEP_LAG ? NULL : CALL(py.PyList_GetItem(refs, count - SWEEP_LAG));
  if (earlier == given.none) py.PyList_SetItem(refs, count - SWEEP_LAG, shared(given.dead));
  return slot;
}

static void note_written(Object tape, Object slot, Object is_scaled) {
  OWNED written = get(tape, name._written);
  OWNED scaled = is_scaled == given.yes ? get(tape, name._scaled) : NULL;
  if (written && slot) py.PyDict_SetItem(written, slot, given.none);
  if (scaled && slot) py.PySet_Add(scaled, slot);
}

static void extend(Object tape, Object field, Object more) {
  OWNED list = get(tape, field);
  if (list && more) py.Py_DecRef(py.PySequence_InPlaceConcat(list, more));
}

/* A node's site is that of the first operation after autograd has numbered it. */
static void note_node(Object tape, Object site) {
  static long long latest = -1;
  OWNED number = CALL(given.sequence_number);
  if (!number || py.PyLong_AsLongLong(number) == latest) return;
  OWNED nodes = get(tape, name._nodes);
  latest = py.PyLong_AsLongLong(number);
  intptr_t place = 2 * latest % py.PyObject_Size(nodes);
  py.PyList_SetItem(nodes, place, shared(number)), py.PyList_SetItem(nodes, place + 1, shared(site));
}

static Object add_step(Object tape, Object plan, Object cells, Object numbers, Object site, Object is_guarded, Object by, Object is_scaled) {
  OWNED mark = get(tape, name.mark);
  OWNED refs = get(tape, name._cells);
  OWNED layouts = get(plan, name.results);
  OWNED writes = get(plan, name.writes);
  OWNED slots = py.PyList_New(0);
  OWNED tensors = py.PyList_New(0);
  if (py.PyErr_Occurred()) return NULL;
  for (intptr_t n = 0, count = py.PyObject_Size(cells); n < count; n++) {
    Object cell = py.PyList_GetItem(cells, n);
    int is_new = !has(cell, name.tape, mark);
    OWNED slot = is_new ? join(refs, mark, cell) : get(cell, name.slot);
    OWNED value = is_new ? get(cell, name.allocation) : NULL;
    OWNED inputs = value && value != given.none ? get(tape, name.inputs) : NULL;
    if (inputs && slot) py.PyDict_SetItem(inputs, slot, value);
    push(slots, slot);
  }
  for (intptr_t n = 0, count = py.PyObject_Size(layouts); n < count && !py.PyErr_Occurred(); n++) {
    OWNED layout = py.PySequence_GetItem(layouts, n);
    if (layout == given.none) { push(tensors, layout); continue; }
    OWNED cell = CALL(given.cell_type);
    OWNED slot = join(refs, mark, cell);
    give(tensors, cell ? tensor_over(layout, cell) : NULL), push(slots, slot), note_written(tape, slot, is_scaled);
  }
  for (intptr_t n = 0, count = py.PyObject_Size(writes); n < count && !py.PyErr_Occurred(); n++) {
    OWNED place = py.PySequence_GetItem(writes, n);
    Object cell = py.PyList_GetItem(cells, py.PyLong_AsLongLong(place));
    set(cell, name.allocation, given.none), set(cell, name.mirror, given.none), set(cell, name.loss, given.none);
    note_written(tape, py.PyList_GetItem(slots, py.PyLong_AsLongLong(place)), is_scaled);
  }
  OWNED all_slots = py.PyErr_Occurred() ? NULL : py.PyList_AsTuple(slots);
  OWNED fields = all_slots ? py.PyTuple_Pack(5, plan, all_slots, site, is_guarded, by) : NULL;
  if (!fields) return NULL;
  extend(tape, name._fields, fields), extend(tape, name._numbers, numbers);
  set(tape, name.site, site), set(tape, name.by, by), note_node(tape, site);
  return result(tensors);
}

static Object add(Object _, Object x) {
  return add_step(AT(x, 0), AT(x, 1), AT(x, 2), AT(x, 3), AT(x, 4), AT(x, 5), AT(x, 6), AT(x, 7));
}

/* Repeating a step */

typedef struct { int64_t *words; size_t count, room; } Facts;

static void state(Facts *facts, int64_t word) {
  if (facts->count == facts->room) {
    int64_t *more = py.PyMem_Realloc(facts->words, sizeof word * (2 * facts->room + 64));
    if (!more) return (void)py.PyErr_NoMemory();
    facts->words = more, facts->room = 2 * facts->room + 64;
  }
  facts->words[facts->count++] = word;
}

static void state_number(Facts *facts, Object number) {
  if (number) state(facts, py.PyLong_AsLongLong(number)), py.Py_DecRef(number);
}

static int walk_tensor(Object x, Facts *facts, Object cells) {
  PlainTensor plain;
  OWNED storage = ask(x, name.untyped_storage);
  OWNED cell = get(storage, name.cell);
  if (!cell || exchange->from_python(x, &plain) || (uint8_t)plain.type == COMPLEX) return 0;
  push(cells, cell), state(facts, plain.rank << 1 | (cell == py.PyList_GetItem(cells, 0))), state(facts, plain.type);
  for (int n = 0; n < plain.rank; n++) state(facts, plain.shape[n]), state(facts, plain.strides[n]);
  state_number(facts, ask(x, name.storage_offset)), state_number(facts, ask(x, name.is_neg));
  return state_number(facts, get(cell, name.nbytes)), 1;
}

/* False for what has no facts that settle a plan, such as a tensor elsewhere. */
static int walk(Object x, Facts *facts, Object cells) {
  OWNED type = py.PyObject_Type(x);
  if (py.PyType_IsSubtype(type, given.tensor)) return walk_tensor(x, facts, cells) && !py.PyErr_Occurred();
  state(facts, (intptr_t)type);
  if (type == given.list || type == given.tuple) {
    intptr_t count = py.PyObject_Size(x);
    state(facts, count);
    for (intptr_t n = 0; n < count; n++)
      if (!walk(type == given.list ? py.PyList_GetItem(x, n) : AT(x, n), facts, cells)) return 0;
  } else if (type == given.real) { /* Its bits tell -0.0 from 0.0. */
    union { double real; int64_t bits; } value = {py.PyFloat_AsDouble(x)};
    state(facts, value.bits);
  } else if (type == given.whole) state(facts, py.PyLong_AsLongLong(x));
  else if (py.PySet_Contains(given.known_by_hash, type) > 0) state(facts, py.PyObject_Hash(x));
  else return 0;
  return !py.PyErr_Occurred();
}

/* An operator is its name, and a function that gives the setting which it heeds. */
static Object facts_of(Object operator, Object arguments, Object options, Object cells) {
  Facts facts = {0};
  OWNED setting = cells ? CALL(AT(operator, 1)) : NULL;
  int is_known = setting && walk(AT(operator, 0), &facts, cells) && walk(setting, &facts, cells) && walk(arguments, &facts, cells);
  Object key, value;
  for (intptr_t place = 0; is_known && options && py.PyDict_Next(options, &place, &key, &value);)
    is_known = walk(key, &facts, cells) && walk(value, &facts, cells);
  OWNED bytes = is_known ? py.PyBytes_FromStringAndSize((char *)facts.words, sizeof *facts.words * facts.count) : NULL;
  py.PyMem_Free(facts.words);
  if (!bytes && py.PyErr_ExceptionMatches(given.exception)) py.PyErr_Clear();
  return result(bytes ? bytes : given.none);
}

static Object describe(Object _, Object x) { return facts_of(AT(x, 0), AT(x, 1), AT(x, 2), AT(x, 3)); }

/* Its value is neither lost, nor still to come from another thread's tape. */
static int is_at_hand(Object cell, Object mark) {
  return has(cell, name.loss, given.none)
         && (has(cell, name.tape, mark) || !has(cell, name.allocation, given.none) || has(cell, name.tape, given.none));
}

/* No Python code runs while this holds the lock, so neither does a signal's handler. */
static Object add_again(Object tape, Object parent, Object site, Object known, Object cells) {
  OWNED by = get(given.current, name.authorship);
  OWNED lock = get(given.recorder, name.lock);
  OWNED is_taken = by && lock ? py.PyObject_CallMethodObjArgs(lock, name.acquire, given.no, NULL) : NULL;
  if (is_taken != given.yes) return NULL;
  int collects = py.PyGC_Disable();
  int is_due = has(given.recorder, name._is_busy, given.no) && has(given.recorder, name._tape, tape)
               && has(tape, name.site, parent) && has(tape, name.by, by);
  OWNED mark = get(tape, name.mark);
  for (intptr_t n = py.PyObject_Size(cells); n--;) is_due &= is_at_hand(py.PyList_GetItem(cells, n), mark);
  OWNED is_scaled = get(given.recorder, name._is_scaling);
  Object tensors = NULL, error[3];
  if (is_due) {
    set(given.recorder, name._is_busy, given.yes);
    tensors = add_step(tape, AT(known, 1), cells, AT(known, 2), site, given.no, by, is_scaled);
  }
  if (collects) py.PyGC_Enable();
  py.PyErr_Fetch(error, error + 1, error + 2);
  if (is_due) set(given.recorder, name._is_busy, given.no);
  py.Py_DecRef(ask(lock, name.release));
  py.PyErr_Restore(error[0], error[1], error[2]);
  return tensors;
}

/* The site's own, or else that of an equal call earlier on the tape. */
static Object repeat_for(Object facts, Object tape, Object site, Object usual) {
  if (!facts || facts == given.none) return NULL;
  if (py.PyObject_RichCompareBool(facts, AT(usual, 0), EQUAL) > 0) return shared(usual);
  OWNED seen = get(tape, name.seen);
  Object found = seen ? shared(py.PyDict_GetItem(seen, facts)) : NULL;
  return set(site, name.repeat, found), found;
}

static Object repeat(Object self, Object arguments, Object options) {
  OWNED tape = get(given.recorder, name._tape);
  OWNED parent = get(tape, name.site);
  OWNED following = parent == given.none ? NULL : get(parent, name.following);
  OWNED site = following ? shared(py.PyDict_GetItem(following, AT(self, 0))) : NULL;
  OWNED usual = get(site, name.repeat);
  if (usual && usual != given.none) {
    OWNED cells = py.PyList_New(0);
    OWNED facts = facts_of(self, arguments, options, cells);
    OWNED known = repeat_for(facts, tape, site, usual);
    OWNED tensors = known ? add_again(tape, parent, site, known, cells) : NULL;
    OWNED pack = tensors ? get(AT(known, 1), name.pack) : NULL;
    if (pack) return py.PyObject_Size(tensors) ? CALL(pack, tensors) : shared(AT(arguments, 0));
  }
  return py.PyErr_Occurred() ? NULL : py.PyObject_Call(AT(self, 2), arguments, options);
}

static Object repeat_view(Object self, Object arguments, Object options) {
  OWNED cells = py.PyList_New(0);
  OWNED facts = facts_of(self, arguments, options, cells);
  if (!facts) return NULL;
  OWNED known = shared(py.PyDict_GetItem(given.views, facts));
  if (known) return CALL(given.reinterpret, AT(arguments, 0), AT(known, 0), AT(known, 1), AT(known, 2));
  return CALL(AT(self, 2), facts, arguments);
}

/* The device's type. `unwinding.py` explains. */

int askers;
char deferred[128];
Object put_aside[3];

static Object look_up_type(Object _, Object guard) {
  if (py.PyErr_Occurred()) py.PyErr_Fetch(put_aside, put_aside + 1, put_aside + 2);
  askers++;
  return shared(given.answer);
}

static Object answer_type(Object _, Object nothing) {
  askers--;
  for (int number = 1; deferred[0] && number < 128; number++)
    if (deferred[number]) deferred[number] = 0, py.PyErr_SetInterruptEx(number);
  deferred[0] = 0;
  return shared(given.device_type);
}

enum { TUPLE = 1, KEYWORDS = 2, NOTHING = 4, ONE = 8 };
Method methods[] = {
    {"new_tensor", new_tensor, ONE},    {"add", add, TUPLE},
    {"describe", describe, TUPLE},      {"repeat", repeat, TUPLE | KEYWORDS},
    {"repeat_view", repeat_view, TUPLE | KEYWORDS},
    {"look_up_type", look_up_type, ONE}, {"answer_type", answer_type, NOTHING},
};
