// What a CPU kernel gets from its caller: scratch memory and threads.
//
// Every kernel runs twice. The first run has no memory and skips the parallel loops, so all it
// does is count the scratch that it takes. A kernel therefore touches tensors and scratch only
// inside ParallelFor or Once, and cannot disagree with itself about how much it needs.
#pragma once

#include <cstdint>

#include "cc/core/base/arena.h"
#include "cc/core/base/arithmetic.h"
#include "cc/core/base/tensor.h"

namespace tf_fused::cpu {

inline constexpr int kCacheLine = Arena::kAlignment;

// A borrowed function of (task, worker).
class TaskFunction {
 public:
  using Erased = void (*)(const void* body, int64_t task, int worker);
  // Calls call(body, task, worker), with some state of the thread set up for the duration.
  using Wrapper = void (*)(Erased call, const void* body, int64_t task, int worker);

  template <class Body>
  TaskFunction(const Body* body, Wrapper wrapper)
      : body_(body), wrapper_(wrapper), call_([](const void* erased, int64_t task, int worker) {
          (*static_cast<const Body*>(erased))(task, worker);
        }) {}

  // Flushes denormals for the duration, so that bits do not depend on the thread's own mode.
  void operator()(int64_t task, int worker) const;

 private:
  const void* body_;
  Wrapper wrapper_;
  Erased call_;
};

class ThreadPool {
 public:
  virtual ~ThreadPool() = default;
  // Runs tasks [0, tasks) and waits. Tasks are handed out in order, so one may wait for an earlier
  // one. Those that overlap in time get different workers, all below `workers`.
  virtual void Run(int64_t tasks, int workers, TaskFunction body) = 0;
};

// A worker for ParallelForWithScratch that is no more than a lambda.
template <class Body>
struct Task {
  Body Run;
};
template <class Body>
Task(Body) -> Task<Body>;

class Context {
 public:
  // For the counting run.
  explicit Context(int workers) : workers_(workers) {}
  // `scratch` is cache-aligned and as large as a counting run with as many workers found.
  Context(int workers, ThreadPool& pool, void* scratch)
      : arena(scratch), workers_(workers), pool_(&pool) {}

  // A context for use inside a task, whose loops all run on the task's thread.
  Context OnThisThread(void* scratch) const { return Context(1, *pool_, scratch); }

  // How many workers pay off for about this many cycles of work.
  int WorkersFor(double cycles) const {
    // Waking a thread costs some ten microseconds.
    constexpr double kCyclesPerWorker = 60'000;
    return static_cast<int>(cycles >= workers_ * kCyclesPerWorker
                                ? workers_
                                : Max(1, static_cast<int64_t>(cycles / kCyclesPerWorker)));
  }

  template <class Body>
  void Once(const Body& body) {
    ParallelFor(1, 1, [&](int64_t) { body(); });
  }

  // visit(range), in order. It may start parallel loops, whose scratch must depend on the range's
  // size alone: the counting run visits only the first and the last, to be quick at any size.
  template <class Visit>
  void ForEachPiece(Partition pieces, const Visit& visit) const {
    const int64_t count = pieces.count(), step = pool_ ? 1 : Max(1, count - 1);
    for (int64_t i = 0; i < count; i += step) visit(pieces[i]);
  }

  // body(task)
  template <class Body>
  void ParallelFor(int64_t tasks, int workers, const Body& body) {
    Run(tasks, workers, [&](int64_t task, int) { body(task); });
  }

  // make_worker(arena) carves one thread's buffers out of `arena` and returns an object whose
  // Run(task) uses them.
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
  // If set, every task runs inside it.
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

// The size, in elements, of a task that only moves memory: long enough for the prefetchers.
inline constexpr int64_t kElementsPerTask = 1 << 17;

// One core moves about four bytes a cycle to or from memory.
inline int WorkersToWrite(const Context& context, int64_t elements, DType dtype) {
  return context.WorkersFor(static_cast<double>(elements) * SizeOf(dtype) / 4);
}

void FillWithZeros(const Tensor& tensor, Context& context);

}  // namespace tf_fused::cpu
