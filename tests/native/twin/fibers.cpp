// Each CUDA thread is a fiber, which runs as far ahead as CUDA allows.
// Built without sanitizers, which would take each switch of stacks for a fault.
#include "fibers.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

namespace twin {

int running_thread;

namespace {

enum class State { at_warp, at_block, finished };

// swapcontext makes a system call, so contexts only start the fibers. noipa keeps callers from
// trusting any register across a switch.
struct Fiber {
  void* resume[5];
  State state;
  const char* instruction;
  void (*combine)();
  std::vector<char> stack = std::vector<char>(256 << 10);
};

std::deque<Fiber> fibers;
void* scheduler[5];
const std::function<void()>* body;

__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause(State state) {
  fibers[running_thread].state = state;
  switch_to(fibers[running_thread].resume, scheduler);
}

void fiber_main() {
  for (;;) {
    pause(State::finished);
    (*body)();
  }
}

__attribute__((noipa)) void add_fiber() {
  running_thread = static_cast<int>(fibers.size());
  Fiber& fiber = fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

State run_warp(int first) {
  for (const Fiber& lead = fibers[first];;) {
    for (running_thread = first; running_thread < first + 32; ++running_thread) {
      Fiber& fiber = fibers[running_thread];
      switch_to(scheduler, fiber.resume);
      const bool same_place = fiber.state != State::at_warp || fiber.instruction == lead.instruction ||
                              !std::strcmp(fiber.instruction, lead.instruction);
      if (fiber.state != lead.state || !same_place) fail("the lanes of a warp have diverged");
    }
    if (lead.state != State::at_warp) return lead.state;
    if (lead.combine) lead.combine();
  }
}

}  // namespace

void run_block(int threads, bool last_warp_first, const std::function<void()>& kernel) {
  while (static_cast<int>(fibers.size()) < threads) add_fiber();
  body = &kernel;
  for (int waiting = threads; waiting;) {
    waiting = 0;
    for (int first = 0; first < threads; first += 32) {
      if (run_warp(last_warp_first ? threads - 32 - first : first) == State::at_block) waiting += 32;
    }
    if (waiting % threads) fail("only some warps reach a barrier");
  }
}

void meet_warp(const char* instruction, void (*combine)()) {
  fibers[running_thread].instruction = instruction;
  fibers[running_thread].combine = combine;
  pause(State::at_warp);
}

void meet_block() { pause(State::at_block); }

void fail(const char* cause) {
  std::fprintf(stderr, "twin: %s\n", cause);
  std::abort();
}

}  // namespace twin
