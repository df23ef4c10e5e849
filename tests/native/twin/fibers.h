// A cluster's threads as fibers. The schedule is the least kind one that CUDA allows: a lane runs on
// until it needs its warp, and a warp until it needs another. Missing synchronisation then shows.
#pragma once

#include <functional>

namespace twin {

extern int running_thread;  // counted through the cluster

void run_cluster(int blocks, int block_threads, bool last_warp_first, const std::function<void()>& kernel);

// Lanes that meet must name the same `instruction`. The last to come runs `combine`, if there is one.
void meet_warp(const char* instruction, void (*combine)() = nullptr);
void meet_block();
void meet_cluster();
// The whole warp rests until `word` has this value.
void await_word(const int* word, int value);

[[noreturn]] void fail(const char* cause);

}  // namespace twin
