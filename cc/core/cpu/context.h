// What a CPU kernel gets from its caller: scratch memory and threads.
//
// Every kernel runs twice. The first run, called the counting run, has no memory and skips the
// parallel loops, so it only counts the scratch that it takes. A kernel may therefore touch tensors
// and scratch only inside ParallelFor or Once. In return, it needs no separate formula for the size
// of its scratch.
#pragma once

#include <cstdint>

#include "cc/core/base/arena.h"
#include "cc/core/base/arithmetic.h"
#include "cc/core/base/tensor.h"

namespace tf_fused::cpu {

inline constexpr int kCacheLine = Arena::kAlignment;

// A reference to a function of (task, worker). It does not own the function.
class TaskFunction {
 public:
  using Erased = void (*)(const void* body, int64_t task, int worker);
  // A function that sets up some state of the thread, calls call(body, task, worker), and restores
  // the state.
  using Wrapper = void (*)(Erased call, const void* body, int64_t task, int worker);

  template <class Body>
  TaskFunction(const Body* body, Wrapper wrapper)
      : body_(body), wrapper_(wrapper), call_([](const void* erased, int64_t task, int worker) {
          (*static_cast<const Body*>(erased))(task, worker);
        }) {}

  // Runs a task with denormals flushed to zero, so that results do not depend on the thread's own
  // floating-point mode.
  void operator()(int64_t task, int worker) const;

 private:
  const void* body_;
  Wrapper wrapper_;
  Erased call_;
};

// The threads that the caller lends to a kernel.
class ThreadPool {
 public:
  virtual ~ThreadPool() = default;
  // Runs tasks [0, tasks) and waits for them. Tasks start in order, so one may wait for an earlier
  // one. Tasks that run at the same time get different worker numbers, all below `workers`.
  virtual void Run(int64_t tasks, int workers, TaskFunction body) = 0;
};

// Wraps a lambda as the worker object that ParallelForWithScratch expects.
template <class Body>
struct Task {
  Body Run;
};
template <class Body>
Task(Body) -> Task<Body>;

class Context {
 public:
  // Makes the context of the counting run.
  explicit Context(int workers) : workers_(workers) {}
  // Makes the context of the real run. `scratch` must be cache-aligned, and as large as a counting
  // run with the same number of workers found.
  Context(int workers, ThreadPool& pool, void* scratch)
      : arena(scratch), workers_(workers), pool_(&pool) {}

  // Returns a context for use inside a task. Its loops all run on that task's thread.
  Context OnThisThread(void* scratch) const { return Context(1, *pool_, scratch); }

  // Returns how many workers are worth using for about this many cycles of work.
  int WorkersFor(double cycles) const {
    // Waking a thread costs about ten microseconds.
    constexpr double kCyclesPerWorker = 60'000;
    return static_cast<int>(cycles >= workers_ * kCyclesPerWorker
                                ? workers_
                                : Max(1, static_cast<int64_t>(cycles / kCyclesPerWorker)));
  }

  // Calls body() on this thread, except in the counting run.
  template <class Body>
  void Once(const Body& body) {
    ParallelFor(1, 1, [&](int64_t) { body(); });
  }

  // Calls visit(range) for each piece, in order. `visit` may start parallel loops, but their
  // scratch must depend only on the size of the range. That is because the counting run visits only
  // the first and the last piece, to be quick at any size.
  template <class Visit>
  void ForEachPiece(Partition pieces, const Visit& visit) const {
    const int64_t count = pieces.count(), step = pool_ ? 1 : Max(1, count - 1);
    for (int64_t i = 0; i < count; i += step) visit(pieces[i]);
  }

  // Calls body(task) for each task in [0, tasks), on up to `workers` threads.
  template <class Body>
  void ParallelFor(int64_t tasks, int workers, const Body& body) {
    Run(tasks, workers, [&](int64_t task, int) { body(task); });
  }

  // Like ParallelFor, for tasks that need scratch. make_worker(arena) must take one thread's
  // buffers from `arena`, and return an object whose Run(task) uses them. It is called once to
  // count the scratch, and then again for each task.
  template <class MakeWorker>
  void ParallelForWithScratch(int64_t tasks, int workers, const MakeWorker& make_worker) {
    workers = static_cast<int>(Min(workers, tasks));
    Arena counter;
    make_worker(counter);
    const Arena::Scope scope(arena);
    char* memory = arena.Take<char>(counter.peak(), workers);
    Run(tasks, workers, [&](int64_t task, int worker) {
      Arena own(memory + worker * counter.peak());
      make_worker(own).Run(task);
    });
  }

  Arena arena;
  // If this is set, every task runs inside it.
  TaskFunction::Wrapper task_wrapper = nullptr;

 private:
  template <class Body>
  void Run(int64_t tasks, int workers, const Body& body) {
    if (!pool_) return;
    const TaskFunction function(&body, task_wrapper);
    if (workers > 1 && tasks > 1) {
      pool_->Run(tasks, static_cast<int>(Min(workers, tasks)), function);
    } else {
      for (int64_t task = 0; task < tasks; ++task) function(task, 0);
    }
  }

  int workers_;
  ThreadPool* pool_ = nullptr;
};

// How many elements a task takes if it only moves memory. It is enough for the hardware
// prefetchers.
inline constexpr int64_t kElementsPerTask = 1 << 17;

// Returns how many workers are worth using to write `elements`. One core moves about four bytes a
// cycle to or from memory.
inline int WorkersToWrite(const Context& context, int64_t elements, DType dtype) {
  return context.WorkersFor(static_cast<double>(elements) * SizeOf(dtype) / 4);
}

void FillWithZeros(const Tensor& tensor, Context& context);

}  // namespace tf_fused::cpu
