// Prefetching into L2, paced by the micro-kernel's steps. A burst fills the core's miss buffers and
// stalls it, while an even trickle hides behind the arithmetic. Addresses are plain integers: a
// prefetch may run past a tensor's end, where it reads nothing and cannot fault.
#pragma once

#include "common.h"

namespace gpm {

GPM_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

template <class T>
GPM_INLINE void prefetch_to_l1(const T* base, Index offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + offset * sizeof(T)));
}

// The part of G that is needed next: a rectangle, walked in several streams at once, because the
// hardware prefetcher then runs ahead in each of them.
class Lookahead {
 public:
  static constexpr Index kStep = 64;  // waits are in fixed point: whole steps pace too coarsely

  Lookahead() = default;

  // Spreads `rows` runs of `length` elements, `stride` apart, over `steps` steps.
  template <class T>
  Lookahead(const T* start, Index rows, Index length, Index stride, Index steps)
      : wait(0),
        run_(reinterpret_cast<std::uintptr_t>(start)),
        line_(line_of(run_)),
        run_bytes_(length * sizeof(T)),
        stride_bytes_(stride * sizeof(T)),
        runs_left_(ceil_div(rows, kStreams)) {
    for (Index s = 0; s < kStreams; ++s) offsets_[s] = s * runs_left_ * stride_bytes_;
    spread_over(steps);
  }

  // The same rectangle of the whole step's matrices, which share the streams among them.
  template <class T, std::size_t Matrices>
  Lookahead(const std::array<const T*, Matrices>& starts, Index rows, Index length, Index stride, Index steps)
      : wait(0),
        run_(reinterpret_cast<std::uintptr_t>(starts[0])),
        line_(line_of(run_)),
        run_bytes_(length * sizeof(T)),
        stride_bytes_(stride * sizeof(T)),
        runs_left_(ceil_div(rows, kStreams / Matrices)) {
    for (std::size_t s = 0; s < kStreams / Matrices * Matrices; ++s) {
      offsets_[s] = reinterpret_cast<std::uintptr_t>(starts[s % Matrices]) - run_ + s / Matrices * runs_left_ * stride_bytes_;
    }
    spread_over(steps);
  }

  // Fetches one line of each stream, and returns the wait until the next.
  GPM_INLINE Index fetch() {
    GPM_UNROLL for (Index s = 0; s < kStreams; ++s) prefetch(line_ + offsets_[s]);
    line_ += kLineBytes;
    if (__builtin_expect(line_ >= run_ + run_bytes_, 0)) {
      run_ += stride_bytes_;
      line_ = line_of(run_);
      if (--runs_left_ == 0) return kNever;
    }
    return period_;
  }

  Index wait = kNever;

 private:
  static constexpr Index kStreams = 6, kNever = Index{1} << 60;

  static std::uintptr_t line_of(std::uintptr_t address) { return address - address % kLineBytes; }

  void spread_over(Index steps) {
    if (stride_bytes_ == run_bytes_) {
      run_bytes_ *= runs_left_;
      runs_left_ = 1;
    }
    const Index fetches = runs_left_ * ceil_div(run_ - line_ + run_bytes_, kLineBytes);
    period_ = std::max(steps * kStep / fetches, kStep);
  }

  std::uintptr_t offsets_[kStreams] = {};
  std::uintptr_t run_ = 0, line_ = 0, run_bytes_ = 0, stride_bytes_ = 0;
  Index runs_left_ = 0, period_ = 0;
};

// The block of the packed basis that is needed next. The tiles that read the present block each
// fetch their part of it.
struct Upcoming {
  std::uintptr_t address;
  Index pace;

  // Each of `tiles` tiles reads `floats_per_step` of the present block in a step.
  Upcoming(const float* present, Index offset, Index floats_per_step, Index tiles)
      : address(reinterpret_cast<std::uintptr_t>(present) + offset * Index{sizeof(float)}),
        pace(std::min(kLineBytes, ceil_div(floats_per_step * Index{sizeof(float)}, tiles))) {}

  GPM_INLINE void advance(Index steps) { address += steps * pace; }
};

}  // namespace gpm
