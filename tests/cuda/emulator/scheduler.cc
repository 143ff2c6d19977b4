// Compiled without sanitizers, which would take a switch of fibers for a return.
#include "tests/cuda/emulator/scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace tf_fused::emulator {

int current_thread = 0;

namespace {

constexpr int kMaxThreads = 1024;
constexpr int kStackBytes = 128 << 10;

enum class State { kFinished, kAtBarrier, kAtWarpOperation };

// The compiler's own jumps, because swapcontext makes a system call on every switch.
struct Fiber {
  void* resume[5];
  char* stack;
  State state;
  WarpOperation operation;
};

Fiber fibers[kMaxThreads];
void* brought[kMaxThreads];
void* scheduler[5];
const std::function<void()>* thread_body;

[[gnu::noinline]] void Jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void Yield(State state) {
  fibers[current_thread].state = state;
  if (!__builtin_setjmp(fibers[current_thread].resume)) Jump(scheduler);
}

// A fiber lives on, to be the same thread of the next block.
void FiberMain() {
  for (;;) {
    (*thread_body)();
    Yield(State::kFinished);
  }
}

[[gnu::noinline]] void Start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  fiber.stack = static_cast<char*>(std::malloc(kStackBytes));
  context.uc_stack.ss_sp = fiber.stack;
  // Uneven sizes spread the tops of the stacks over the cache's sets.
  context.uc_stack.ss_size = kStackBytes - current_thread % 64 * 320;
  makecontext(&context, FiberMain, 0);
  setcontext(&context);
}

[[gnu::noinline]] void Resume(int thread) {
  current_thread = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].stack) Jump(fibers[thread].resume);
  Start(fibers[thread]);
}

State RunWarp(int first, bool reversed) {
  const Fiber* lanes = fibers + first;
  for (;;) {
    for (int i = 0; i < kLanes; ++i) Resume(first + (reversed ? kLanes - 1 - i : i));
    const bool waits = lanes->state == State::kAtWarpOperation;
    const auto agrees = [&](const Fiber& lane) {
      return lane.state == lanes->state && (!waits || lane.operation == lanes->operation);
    };
    if (!std::all_of(lanes, lanes + kLanes, agrees)) Fail("the lanes of a warp diverged");
    if (!waits) return lanes->state;
    lanes->operation(brought + first);
  }
}

}  // namespace

void RunThreads(int threads, bool reversed, const std::function<void()>& body) {
  if (threads % kLanes || threads > kMaxThreads) Fail("a block must be up to 32 whole warps");
  thread_body = &body;
  const int warps = threads / kLanes;
  for (int finished = 0; finished < warps;) {
    if (finished > 0) Fail("some threads ended while others wait at a barrier");
    for (int i = 0; i < warps; ++i) {
      finished += RunWarp((reversed ? warps - 1 - i : i) * kLanes, reversed) == State::kFinished;
    }
  }
}

void Barrier() { Yield(State::kAtBarrier); }

void Converge(WarpOperation operation, void* own) {
  fibers[current_thread].operation = operation;
  brought[current_thread] = own;
  Yield(State::kAtWarpOperation);
}

void Fail(const char* message) {
  std::fprintf(stderr, "CUDA emulator, thread %d: %s\n", current_thread, message);
  std::abort();
}

}  // namespace tf_fused::emulator
