/* Clocks, hashing and relaxed atomics. All of it is safe in the signal handler. */
#ifndef SCALEPROF_BASICS_H
#define SCALEPROF_BASICS_H

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <time.h>
#include <unistd.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

#define LOAD(place) atomic_load_explicit(&(place), memory_order_relaxed)
#define STORE(place, value) atomic_store_explicit(&(place), (value), memory_order_relaxed)
#define ADD(place, value) atomic_fetch_add_explicit(&(place), (value), memory_order_relaxed)

/* The kernel's three CPU clocks. The first two advance a scheduler tick at a time. */
typedef enum { CPU_ALL_TICKS = 0, CPU_USER_TICKS = 1, CPU_EXACT = 2 } CpuClockKind;

/* Encoded as in Linux's include/linux/posix-timers.h, so that one thread can name another's. */
static inline clockid_t thread_clock(pid_t tid, CpuClockKind kind)
{
    return (clockid_t)(~(unsigned)tid << 3 | 4u | (unsigned)kind);
}

/* Nanoseconds, or -1 once the clock's thread has gone. */
static inline int64_t read_clock(clockid_t clock)
{
    struct timespec time;
    return clock_gettime(clock, &time) == 0 ? time.tv_sec * SECOND + time.tv_nsec : -1;
}

static inline int64_t now_ns(void) { return read_clock(CLOCK_MONOTONIC); }

static inline struct timespec as_timespec(int64_t ns)
{
    return (struct timespec){.tv_sec = ns / SECOND, .tv_nsec = ns % SECOND};
}

static inline pid_t own_tid(void) { return (pid_t)syscall(SYS_gettid); }

static inline uintptr_t thread_pointer(void)
{
    uintptr_t pointer;
#ifdef __x86_64__
    __asm__("mov %%fs:0, %0" : "=r"(pointer));
#else
    __asm__("mrs %0, tpidr_el0" : "=r"(pointer));
#endif
    return pointer;
}

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* Folds `value` into `hash`. The constants are SplitMix64's. */
static inline uint64_t hash_with(uint64_t hash, uint64_t value)
{
    uint64_t x = hash * UINT64_C(0x9E3779B97F4A7C15) + value + 1;
    x = (x ^ x >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    x = (x ^ x >> 27) * UINT64_C(0x94D049BB133111EB);
    return x ^ x >> 31;
}

static inline uint64_t hash_bytes(uint64_t hash, const char *bytes, size_t size)
{
    for (size_t done = 0; done < size; done += 8) {
        uint64_t word = 0;
        memcpy(&word, bytes + done, size - done < 8 ? size - done : 8);
        hash = hash_with(hash, word);
    }
    return hash;
}

/* From `least` up to but not including `most`. The seed is a time, so it needs no state. */
static inline int64_t random_between(int64_t least, int64_t most, int64_t seed)
{
    return least + (int64_t)(hash_with(0, (uint64_t)seed) % (uint64_t)(most - least));
}

#endif
