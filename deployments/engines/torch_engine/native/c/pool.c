// Threads that help the caller through a list of tasks.
//
// The caller waits only for tasks that were taken, never for a thread to turn up, so a busy machine
// costs little. A helper stays awake between the products of a step, and sleeps between requests.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "kernels.h"

#define PATIENCE 400  // rounds of `wait_a_little` before a helper sleeps: under a millisecond
#define STACK_BYTES (8 << 20)  // Attention needs more than some systems give by default.

static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER, bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_bell = PTHREAD_COND_INITIALIZER;
static atomic_int untaken, unfinished, helpers_wanted, helpers_asleep;
static int helpers_started;
static struct {
    Task *task;
    const void *context;
    int count;
} current;

static void wait_a_little(void) {
    EACH(i, 8) relax();
    sched_yield();
}

static bool run_one(void) {
    int left = untaken;
    while (left > 0) {
        if (atomic_compare_exchange_weak(&untaken, &left, left - 1)) {
            // `current` cannot change until this task is finished.
            current.task(current.context, current.count - left);
            unfinished--;
            return true;
        }
    }
    return false;
}

static void *help(void *argument) {
    int rank = (intptr_t)argument;
    for (;;) {
        for (int idle = 0; idle < PATIENCE && rank < helpers_wanted; idle++) {
            if (run_one()) idle = 0;
            else wait_a_little();
        }
        pthread_mutex_lock(&bed);
        helpers_asleep++;
        while (!untaken || rank >= helpers_wanted) pthread_cond_wait(&alarm_bell, &bed);
        helpers_asleep--;
        pthread_mutex_unlock(&bed);
    }
    return NULL;
}

static bool start_helper(intptr_t rank) {
    pthread_t thread;
    pthread_attr_t options;
    if (pthread_attr_init(&options)) return false;
    pthread_attr_setstacksize(&options, STACK_BYTES);
    pthread_attr_setdetachstate(&options, PTHREAD_CREATE_DETACHED);
    bool has_started = !pthread_create(&thread, &options, help, (void *)rank);
    pthread_attr_destroy(&options);
    return has_started;
}

static void call_helpers(int count) {
    helpers_wanted = count;
    while (helpers_started < count && start_helper(helpers_started)) helpers_started++;
    if (helpers_asleep) {
        pthread_mutex_lock(&bed);
        pthread_cond_broadcast(&alarm_bell);
        pthread_mutex_unlock(&bed);
    }
}

void run_tasks(Task *task, const void *context, int count, int threads) {
    // If another model in this process has the helpers, do without them.
    if (threads < 2 || count < 2 || pthread_mutex_trylock(&in_use)) {
        for (int index = 0; index < count; index++) task(context, index);
        return;
    }
    current.task = task;
    current.context = context;
    current.count = count;
    unfinished = count;
    untaken = count;
    call_helpers(threads - 1);
    while (unfinished) {
        if (!run_one()) wait_a_little();
    }
    pthread_mutex_unlock(&in_use);
}
