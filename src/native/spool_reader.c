#include "spool_reader.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "basics.h"
#include "spool_format.h"
#include "spool_layout.h"

/* A record takes microseconds, so a writer that is only waiting for a core is seldom this late. */
#define LONGEST_WRITE SECOND

/* The program can scribble on its spool, so nothing read from it is trusted as a bound. */
typedef struct SpoolReader {
    PyObject_HEAD
    LIST_ENTRY(SpoolReader) link;
    Spool *spool;
    uint64_t layout_id, tail, given_back;
    uint64_t head_at_stall; /* when it last found a record unfinished that it had not met before */
    int64_t stalled_ns;
    bool is_in_gap;
    Py_ssize_t lost_records;
} SpoolReader;

static pthread_mutex_t readers_lock = PTHREAD_MUTEX_INITIALIZER; /* guards the next two */
static LIST_HEAD(, SpoolReader) readers;
static bool have_all_left;

static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int descriptor;
    struct stat file;
    if (!PyArg_ParseTuple(args, "i", &descriptor))
        return NULL;
    if (fstat(descriptor, &file) != 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    if (file.st_size != sizeof(Spool))
        return PyErr_Format(PyExc_ValueError, "its spool has another size");
    Spool *spool = mmap(NULL, sizeof(Spool), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (spool == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);

    SpoolReader *self = NULL;
    if (spool->layout_id == spool_layout_id())
        self = (SpoolReader *)type->tp_alloc(type, 0);
    else
        PyErr_Format(PyExc_ValueError, "its spool is from another build of scaleprof");
    if (!self) {
        munmap(spool, sizeof(Spool));
        return NULL;
    }
    self->spool = spool;
    self->layout_id = spool_layout_id();
    pthread_mutex_lock(&readers_lock);
    LIST_INSERT_HEAD(&readers, self, link);
    if (have_all_left)
        STORE(spool->reader_has_left, 1);
    pthread_mutex_unlock(&readers_lock);
    return (PyObject *)self;
}

static void reader_dealloc(PyObject *object)
{
    Spool *spool = ((SpoolReader *)object)->spool;
    pthread_mutex_lock(&readers_lock);
    LIST_REMOVE((SpoolReader *)object, link);
    pthread_mutex_unlock(&readers_lock);
    STORE(spool->reader_has_left, 1);
    munmap(spool, sizeof(Spool));
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

static PyObject *leave_all(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(ignored))
{
    pthread_mutex_lock(&readers_lock);
    have_all_left = true;
    for (SpoolReader *reader = LIST_FIRST(&readers); reader; reader = LIST_NEXT(reader, link))
        STORE(reader->spool->reader_has_left, 1);
    pthread_mutex_unlock(&readers_lock);
    Py_RETURN_NONE;
}

/* Frees the pages that have been read, so that the spool takes up only what waits in it. */
static void give_back_pages(SpoolReader *self)
{
    uint64_t until = self->tail - self->tail % ((uint64_t)sysconf(_SC_PAGESIZE) / 8);
    atomic_store(&self->spool->passed, self->tail); /* before the abandoned tags are wiped */
    while (self->given_back < until) {
        uint64_t start = self->given_back % RING_WORDS;
        uint64_t words = until - self->given_back;
        if (words > RING_WORDS - start)
            words = RING_WORDS - start;
        madvise((void *)&self->spool->ring[start], words * 8, MADV_REMOVE);
        self->given_back += words;
    }
    atomic_store_explicit(&self->spool->tail, until, memory_order_release);
}

/* Leaves out the checksum, and tells whether it holds. */
static bool copy_record(Spool *spool, uint64_t place, uint64_t tag, char *into)
{
    uint64_t checksum = tag, words = tag_words(tag);
    memcpy(into, &tag, 8);
    for (uint64_t index = 1; index < words; index++) {
        uint64_t word = LOAD(spool->ring[(place + index) % RING_WORDS]);
        memcpy(into + 8 * index, &word, 8);
        checksum += word;
    }
    return checksum == LOAD(spool->ring[(place + words) % RING_WORDS]);
}

static PyObject *reader_take(PyObject *object, PyObject *is_last)
{
    SpoolReader *self = (SpoolReader *)object;
    Spool *spool = self->spool;
    uint64_t waiting = LOAD(spool->head) - self->tail;
    if (waiting > RING_WORDS)
        return PyErr_Format(PyExc_ValueError, "its spool was overwritten");
    PyObject *records = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)waiting * 8);
    if (!records)
        return NULL;

    bool is_overdue = waiting > RING_WORDS / 2 || now_ns() - self->stalled_ns > LONGEST_WRITE;
    char *next = PyBytes_AS_STRING(records);
    uint64_t place = self->tail, end = place + waiting;
    while (place < end) {
        _Atomic uint64_t *first = &spool->ring[place % RING_WORDS];
        uint64_t tag = atomic_load_explicit(first, memory_order_acquire), words = tag_words(tag);
        if (tag_is_at(tag, place) && words < end - place) {
            bool is_sound = copy_record(spool, place, tag, next);
            self->lost_records += self->is_in_gap + !is_sound;
            self->is_in_gap = false;
            next += is_sound ? words * 8 : 0;
            place += words + 1;
        } else if (is_last == Py_True || (is_overdue && place < self->head_at_stall)) {
            /* Its length is not known, and the next word may begin another such record. */
            if (!atomic_compare_exchange_strong(first, &tag, abandoned_tag(place)) &&
                is_last != Py_True)
                break; /* its writer has just gone on */
            self->is_in_gap = true;
            place++;
        } else {
            if (place >= self->head_at_stall) {
                self->head_at_stall = end;
                self->stalled_ns = now_ns();
            }
            break;
        }
    }
    self->tail = place;
    give_back_pages(self);
    _PyBytes_Resize(&records, next - PyBytes_AS_STRING(records));
    return records;
}

static PyObject *reader_status(PyObject *object, PyObject *Py_UNUSED(ignored))
{
    SpoolReader *self = (SpoolReader *)object;
    Spool *spool = self->spool;
    if (spool->layout_id != self->layout_id || LOAD(spool->head) - self->tail > RING_WORDS)
        return PyErr_Format(PyExc_ValueError, "its spool was overwritten");
    PyObject *losses = PyTuple_New(LOSS_COUNT);
    for (int cause = 0; losses && cause < LOSS_COUNT; cause++) {
        PyObject *lost_ns = PyLong_FromLongLong(LOAD(spool->lost_cpu_ns[cause]));
        if (lost_ns)
            PyTuple_SET_ITEM(losses, cause, lost_ns);
        else
            Py_CLEAR(losses);
    }
    return Py_BuildValue("LLLNL", (long long)LOAD(spool->heartbeat_ns),
                         (long long)LOAD(spool->cpu_ns), (long long)LOAD(spool->peak_rss_bytes),
                         losses, (long long)LOAD(spool->refusals));
}

static PyObject *reader_troubles(PyObject *object, PyObject *Py_UNUSED(ignored))
{
    SpoolReader *self = (SpoolReader *)object;
    return Py_BuildValue("Kn", (unsigned long long)LOAD(self->spool->troubles), self->lost_records);
}

static PyObject *reader_layout(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(ignored))
{
    PyObject *layout = PyDict_New();
    for (const LayoutEntry *entry = spool_layout; layout && entry->name; entry++) {
        PyObject *text = PyUnicode_FromFormat("%lld%s", (long long)entry->value, entry->type);
        if (!text || PyDict_SetItemString(layout, entry->name, text) != 0)
            Py_CLEAR(layout);
        Py_XDECREF(text);
    }
    return layout;
}

static PyObject *reader_layout_id(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromUnsignedLongLong(spool_layout_id());
}

static PyObject *reader_time_waits_closely(PyObject *object, PyObject *is_wanted)
{
    STORE(((SpoolReader *)object)->spool->times_waits_closely, is_wanted == Py_True);
    Py_RETURN_NONE;
}

static PyObject *reader_ask_for_open_waits(PyObject *object, PyObject *Py_UNUSED(ignored))
{
    STORE(((SpoolReader *)object)->spool->wants_open_waits, 1);
    Py_RETURN_NONE;
}

static PyObject *reader_owes_open_waits(PyObject *object, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(atomic_load(&((SpoolReader *)object)->spool->wants_open_waits) != 0);
}

static PyMethodDef reader_methods[] = {
    {"ask_for_open_waits", reader_ask_for_open_waits, METH_NOARGS,
     "ask_for_open_waits(): have the waits that still last written out at the next round."},
    {"owes_open_waits", reader_owes_open_waits, METH_NOARGS,
     "owes_open_waits(): whether that is yet to happen."},
    {"time_waits_closely", reader_time_waits_closely, METH_O,
     "time_waits_closely(is_wanted): look more often while waits follow each other directly."},
    {"take", reader_take, METH_O,
     "take(is_last): the finished records since the last call. If is_last, it waits for none."},
    {"status", reader_status, METH_NOARGS,
     "status(): (heartbeat_ns, cpu_ns, peak_rss_bytes, lost ns by cause, refusals)."},
    {"troubles", reader_troubles, METH_NOARGS,
     "troubles(): (the TROUBLE_ bits, how many records were unfinished or damaged)."},
    {"layout", reader_layout, METH_NOARGS | METH_STATIC,
     "layout(): by name, each constant, each record's size, and each field's offset and type."},
    {"layout_id", reader_layout_id, METH_NOARGS | METH_STATIC,
     "layout_id(): a hash of that, with which a spool begins."},
    {"leave_all", leave_all, METH_NOARGS | METH_STATIC,
     "Make every process stop sampling and end its threads. Its spool can still be read."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot reader_slots[] = {
    {Py_tp_new, reader_new},
    {Py_tp_dealloc, reader_dealloc},
    {Py_tp_methods, reader_methods},
    {Py_tp_doc, "SpoolReader(descriptor). The process stops sampling once this is dropped."},
    {0, NULL},
};

PyType_Spec spool_reader_spec = {
    .name = "scaleprof._native.SpoolReader",
    .basicsize = sizeof(SpoolReader),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = reader_slots,
};
