// A block's threads as fibers. The schedule is the least kind one that CUDA allows: a lane runs on
// until it needs its warp, and a warp until it needs the block. Missing synchronisation then shows.
#pragma once

#include <functional>

namespace twin {

extern int running_thread;

void run_block(int threads, bool last_warp_first, const std::function<void()>& kernel);

// Lanes that meet must name the same `instruction`. The last to come runs `combine`, if there is one.
void meet_warp(const char* instruction, void (*combine)() = nullptr);
void meet_block();

[[noreturn]] void fail(const char* cause);

}  // namespace twin
