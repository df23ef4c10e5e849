// Each CUDA thread is a fiber, which runs as far ahead as CUDA allows.
// Built without sanitizers, which would take each switch of stacks for a fault.
#include "fibers.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>

namespace twin {

int running_thread;

namespace {

enum class State { ready, at_warp, at_block, at_cluster, at_word, finished };

// swapcontext makes a system call, so contexts only start the fibers. noipa keeps callers from
// trusting any register across a switch.
struct Fiber {
  void* resume[5];
  State state;
  const char* instruction;
  void (*combine)();
  const int* word;
  int value;
};

constexpr std::size_t kStackBytes = 256 << 10;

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
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};  // never freed, and mostly never touched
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

void run_cluster(int blocks, int block_threads, bool last_warp_first, const std::function<void()>& kernel) {
  const int threads = blocks * block_threads;
  while (static_cast<int>(fibers.size()) < threads) add_fiber();
  body = &kernel;
  const auto warps_in = [](State state, int first, int count) {
    int found = 0;
    for (int lead = first; lead < first + count; lead += 32) found += fibers[lead].state == state;
    return found;
  };
  const auto release = [&](State state, int first, int count) {
    if (warps_in(state, first, count) < count / 32) return;
    for (int lead = first; lead < first + count; lead += 32) fibers[lead].state = State::ready;
  };
  release(State::finished, 0, threads);
  // After each pause the search starts over, so the favoured warps get as far ahead as they can.
  for (int turn = 0; turn < threads;) {
    const int first = last_warp_first ? threads - 32 - turn : turn;
    const Fiber& lead = fibers[first];
    if (lead.state == State::ready || (lead.state == State::at_word && *lead.word == lead.value)) {
      const State state = run_warp(first);
      if (state == State::at_block) release(state, first - first % block_threads, block_threads);
      if (state == State::at_cluster) release(state, 0, threads);
      turn = 0;
    } else {
      turn += 32;
    }
  }
  if (warps_in(State::finished, 0, threads) < threads / 32) fail("some warps wait for ever");
}

void meet_warp(const char* instruction, void (*combine)()) {
  fibers[running_thread].instruction = instruction;
  fibers[running_thread].combine = combine;
  pause(State::at_warp);
}

void meet_block() { pause(State::at_block); }
void meet_cluster() { pause(State::at_cluster); }

void await_word(const int* word, int value) {
  fibers[running_thread].word = word;
  fibers[running_thread].value = value;
  pause(State::at_word);
}

void fail(const char* cause) {
  std::fprintf(stderr, "twin: %s\n", cause);
  std::abort();
}

}  // namespace twin
