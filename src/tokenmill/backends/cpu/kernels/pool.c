// Threads that claim tasks. Nobody waits for a thread, only for a task that has been started, so
// a core that is busy with something else slows a step down and does not stall it.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "runtime.h"

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

#define SPIN_NANOSECONDS 30000
// Longer than the pause between two steps. After it, an idle server uses no CPU.
#define YIELD_NANOSECONDS 1000000

typedef struct {
    // The next index in the high half, and the end in the low half.
    _Alignas(128) _Atomic uint64_t unclaimed;
    _Alignas(128) Pool *pool;
    pthread_t id;
    int number;
} Thread;

struct Pool {
    _Alignas(128) atomic_uint round;
    Task *task;
    const void *work;
    _Alignas(128) atomic_int num_unfinished;
    _Alignas(128) atomic_int num_asleep;
    atomic_bool is_closing;
    int num_threads, num_started;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    Thread threads[];
};

unsigned flush_denormals(void) {
#if defined(__SSE2__)
    unsigned mode = _mm_getcsr();
    _mm_setcsr(0x9fc0);
    return mode;
#elif defined(__aarch64__)
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)1 << 24));
    return (unsigned)mode;
#else
    return 0;
#endif
}

void restore_denormals(unsigned mode) {
#if defined(__SSE2__)
    _mm_setcsr(mode);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)mode));
#endif
}

typedef struct {
    unsigned spins;
    int64_t since;
} Wait;

// Passes a moment. False once the wait is so long that the thread should sleep.
static bool linger(Wait *wait) {
#if defined(__SSE2__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    if (++wait->spins % 64) return true;
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    int64_t now = clock.tv_sec * 1000000000LL + clock.tv_nsec;
    if (!wait->since) wait->since = now;
    if (now - wait->since > YIELD_NANOSECONDS) return false;
    if (now - wait->since > SPIN_NANOSECONDS) sched_yield();
    return true;
}

// Helpers take from the far end, which leaves the owner the memory that it has prefetched.
static int claim(Thread *owner, bool is_own) {
    uint64_t range = atomic_load_explicit(&owner->unclaimed, memory_order_relaxed);
    for (;;) {
        uint32_t next = range >> 32, end = (uint32_t)range;
        if (next >= end) return -1;
        uint64_t rest = is_own ? range + ((uint64_t)1 << 32) : range - 1;
        if (atomic_compare_exchange_weak(&owner->unclaimed, &range, rest))
            return is_own ? next : end - 1;
    }
}

// A claimed task keeps its round from ending, so `task` and `work` are read only after a claim.
static void work_off(Pool *pool, int thread) {
    int num_done = 0;
    for (int offset = 0; offset < pool->num_threads; offset++) {
        Thread *owner = &pool->threads[(thread + offset) % pool->num_threads];
        for (int index; (index = claim(owner, offset == 0)) >= 0; num_done++)
            pool->task(pool->work, index, thread);
    }
    if (num_done) atomic_fetch_sub(&pool->num_unfinished, num_done);
}

static void sleep_through(Pool *pool, unsigned round) {
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->num_asleep, 1);
    if (atomic_load(&pool->round) == round) pthread_cond_wait(&pool->wake, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

static void *serve(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    flush_denormals();
    for (;;) {
        unsigned round = atomic_load(&pool->round);
        if (atomic_load(&pool->is_closing)) return NULL;
        work_off(pool, self->number);
        for (Wait wait = {0}; atomic_load(&pool->round) == round;)
            if (!linger(&wait)) sleep_through(pool, round);
    }
}

static void start_round(Pool *pool) {
    atomic_fetch_add(&pool->round, 1);
    if (!atomic_load(&pool->num_asleep)) return;
    pthread_mutex_lock(&pool->lock);
    atomic_store(&pool->num_asleep, 0);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
}

void pool_run(Pool *pool, Task *task, const void *work, int count) {
    if (count == 1) task(work, 0, 0);
    if (count <= 1) return;
    pool->task = task;
    pool->work = work;
    atomic_store_explicit(&pool->num_unfinished, count, memory_order_relaxed);
    for (int thread = 0; thread < pool->num_threads; thread++) {
        uint64_t start = share_start(count, thread, pool->num_threads);
        uint64_t range = start << 32 | share_start(count, thread + 1, pool->num_threads);
        atomic_store_explicit(&pool->threads[thread].unclaimed, range, memory_order_release);
    }
    start_round(pool);
    work_off(pool, 0);
    // Sleeping frees this core for a thread that lost its own in the middle of a task.
    for (Wait wait = {0}; atomic_load(&pool->num_unfinished);)
        if (!linger(&wait)) nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
}

// The caller is thread 0. If a thread cannot be started, the others take over its share.
Pool *pool_open(int num_threads) {
    size_t bytes = sizeof(Pool) + num_threads * sizeof(Thread);
    Pool *pool = aligned_alloc(_Alignof(Pool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->num_threads = num_threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);

    // Signals belong to the interpreter's threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (int number = 1; number < num_threads; number++) {
        Thread *thread = &pool->threads[number];
        thread->pool = pool;
        thread->number = number;
        if (pthread_create(&thread->id, NULL, serve, thread)) break;
        pool->num_started = number;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

void pool_close(Pool *pool) {
    atomic_store(&pool->is_closing, true);
    start_round(pool);
    for (int number = 1; number <= pool->num_started; number++)
        pthread_join(pool->threads[number].id, NULL);
    pthread_mutex_destroy(&pool->lock);
    pthread_cond_destroy(&pool->wake);
    free(pool);
}
