// The core's ThreadPool on top of any scheduler of closures, such as TensorFlow's intra-op pool.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "cc/core/cpu/context.h"

namespace tf_fused::host {

// The calling thread takes tasks too, and waits only for tasks that others have begun. So a busy
// scheduler costs parallelism but can never block the call.
class WorkerPool final : public cpu::ThreadPool {
 public:
  using Scheduler = std::function<void(std::function<void()>)>;

  explicit WorkerPool(Scheduler schedule) : schedule_(std::move(schedule)) {}

  // Starts a thread for each helper, for callers that have no pool.
  static WorkerPool OnNewThreads() {
    return WorkerPool([](std::function<void()> help) { std::thread(std::move(help)).detach(); });
  }

  void Run(int64_t tasks, int workers, cpu::TaskFunction body) override {
    // Shared, because a helper may start after the job is over.
    const auto job = std::make_shared<Job>(tasks, body);
    for (int worker = 1; worker < workers; ++worker) {
      schedule_([job, worker] { job->Work(worker); });
    }
    job->Work(0);
    job->Wait();
  }

 private:
  class Job {
   public:
    Job(int64_t tasks, cpu::TaskFunction body) : tasks_(tasks), body_(body), unfinished_(tasks) {}

    void Work(int worker) {
      int64_t done = 0;
      for (int64_t task; (task = next_.fetch_add(1, std::memory_order_relaxed)) < tasks_; ++done) {
        body_(task, worker);
      }
      if (done == 0 || unfinished_.fetch_sub(done) != done) return;
      const std::lock_guard<std::mutex> lock(mutex_);
      finished_.notify_one();
    }

    void Wait() {
      // The last task is usually close to its end, and sleeping would cost more than that.
      constexpr int kSpins = 200;
      for (int spin = 0; spin < kSpins && unfinished_ > 0; ++spin) std::this_thread::yield();
      std::unique_lock<std::mutex> lock(mutex_);
      finished_.wait(lock, [this] { return unfinished_ == 0; });
    }

   private:
    const int64_t tasks_;
    const cpu::TaskFunction body_;
    std::atomic<int64_t> next_{0};
    std::atomic<int64_t> unfinished_;
    std::mutex mutex_;
    std::condition_variable finished_;
  };

  Scheduler schedule_;
};

}  // namespace tf_fused::host
