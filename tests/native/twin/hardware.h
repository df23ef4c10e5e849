// The emulated chip's instructions, on plain words.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fibers.h"

namespace twin {

using Word = std::uint32_t;
enum class Operand { tf32, bf16, f16 };

int thread_index();
int block_index();
void* shared_memory();

// A message lands at once, and so overwrites what its receiver has yet to read.
void init_barrier(void* barrier);
void expect_bytes(void* barrier, int bytes);
void await_barrier(void* barrier, int parity);
void send_async(int block, void* to, const void* from, void* barrier);

// The destination reads as NaN from now until the issuing thread has waited for the copy.
void copy_async(void* to, const void* from, bool inside);
void commit_copies();
void wait_copies(std::size_t pending);

void load_constant(const void* from, Word* out);
void load_matrices(bool transpose, const void* row, Word* out);
Word transpose_matrix(Word pair);
float shuffle_xor(float x, int lanes);
void mma(Operand operand, float* sums, const Word* a, Word b0, Word b1);

std::uint16_t round_to(Operand operand, float x);
float widen(Operand operand, Word bits);

}  // namespace twin
