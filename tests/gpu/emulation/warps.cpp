// Runs a grid one warp at a time. Each lane is a fiber, which yields when it shuffles or ends.
#include <ucontext.h>

#define SCHEDULER
#include "device.h"

namespace {
const int WARP = 32;
struct Lane {
  void* resume[5];
  bool done;
  unsigned distance;
  unsigned long long given, received;
  alignas(16) char stack[1 << 18];
} lanes[WARP];
void* scheduler[5];
int current;
Emulator state;
void (*entry)(Emulator*, const void*);
const void* arguments;

// swapcontext would make a system call at each switch.
__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void fiber() {
  for (;;) {
    transfer(lanes[current].resume, scheduler);
    entry(&state, arguments);
    lanes[current].done = true;
  }
}

__attribute__((noinline)) void start(Lane& lane) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = lane.stack;
  context.uc_stack.ss_size = sizeof lane.stack;
  makecontext(&context, fiber, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned distance) {
  Lane& lane = lanes[current];
  if (mask != 0xffffffffu) state.fault = "only full-mask shuffles are emulated";
  lane.given = value;
  lane.distance = distance;
  transfer(lane.resume, scheduler);
  return lane.received;
}

void run_warp(unsigned first, bool backward) {
  for (Lane& lane : lanes) lane.done = false;
  for (int ended = 0; ended < WARP;) {
    for (int n = 0; n < WARP; ++n) {
      current = backward ? WARP - 1 - n : n;
      if (lanes[current].done) continue;
      state.thread.x = first + current;
      transfer(scheduler, lanes[current].resume);
      ended += lanes[current].done;
    }
    if (ended % WARP) state.fault = "a lane is missing from a full-mask shuffle";
    for (unsigned n = 0; n < WARP; ++n) {
      unsigned from = n + lanes[n].distance;
      lanes[n].received = lanes[from < WARP ? from : n].given;
    }
  }
}
}  // namespace

// Gives what went wrong, or null. Only one thread may call it at a time.
extern "C" const char* launch(decltype(entry) kernel, const void* words, int blocks, int threads, int backward) {
  if (!state.shuffle) for (current = 0; current < WARP; ++current) start(lanes[current]);
  state.shuffle = shuffle, state.fault = nullptr, entry = kernel, arguments = words;
  int warps = threads / WARP, all = blocks * warps;
  for (int n = 0; n < all; ++n) {
    int warp = backward ? all - 1 - n : n;
    state.block.x = warp / warps;
    run_warp(warp % warps * WARP, backward);
  }
  return state.fault;
}
