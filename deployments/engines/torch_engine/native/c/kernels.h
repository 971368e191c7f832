// What the kernels share.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#include "api.h"
#pragma GCC visibility pop
#include "vector.h"

// pool.c: run task(context, 0) to task(context, count - 1), and return when all are done.
typedef void Task(const void *context, int index);
void run_tasks(Task *task, const void *context, int count, int threads);

// Where part `index` starts, of `total` things in `parts` nearly equal parts.
INLINE int boundary(int total, int parts, int index) { return (int64_t)total * index / parts; }
