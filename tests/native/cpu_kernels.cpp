// Runs the C++ kernels without Python, so that sanitizers and emulators can watch them. Every buffer
// is allocated at its exact size, and the gaps between a matrix's rows are checked afterwards.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "common.h"

using namespace gpm;

namespace {

std::mt19937 random_bits(0);

Index draw(Index low, Index high) { return std::uniform_int_distribution<Index>(low, high)(random_bits); }

// A matrix's memory. Values are multiples of 1/16 below 8, which every dtype holds exactly.
class Memory {
 public:
  Memory(Dtype dtype, Index size, bool is_positive = false)
      : dtype_(dtype), bytes_(size * (dtype == Dtype::f32 ? 4 : 2)) {
    for (Index i = 0; i < size; ++i) set(i, draw(is_positive ? 1 : -127, 127) / 16.0f);
  }

  void* at(Index i) { return bytes_.data() + i * (dtype_ == Dtype::f32 ? 4 : 2); }

  double get(Index i) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, at(i), dtype_ == Dtype::f32 ? 4 : 2);
    if (dtype_ == Dtype::f16) {
      const int exponent = bits >> 10 & 31, fraction = bits & 1023;
      const double size = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
      return bits >> 15 ? -size : size;
    }
    if (dtype_ == Dtype::bf16) bits <<= 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }

 private:
  void set(Index i, float value) {
    std::uint32_t bits;
    std::memcpy(&bits, &value, 4);
    if (dtype_ == Dtype::bf16) bits >>= 16;
    if (dtype_ == Dtype::f16 && value != 0) bits = (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
    std::memcpy(at(i), &bits, dtype_ == Dtype::f32 ? 4 : 2);
  }

  Dtype dtype_;
  std::vector<char> bytes_;
};

// Columns of the discrete cosine transform are orthonormal.
std::vector<float> cosine_basis(Index width, Index rank) {
  std::vector<float> basis(width * rank);
  for (Index i = 0; i < width; ++i) {
    for (Index j = 0; j < rank; ++j) {
      basis[i * rank + j] = std::sqrt((j ? 2.0 : 1.0) / width) * std::cos(M_PI * (i + 0.5) * j / width);
    }
  }
  return basis;
}

bool passes(const Kernels& kernels, BasisShape shape, Index count, Mode mode) {
  const auto [width, rank, transposed, dtype] = shape;
  const Index rows = transposed ? width : count, cols = transposed ? count : width;
  const Index stride = cols + draw(0, 1) * draw(1, 9), offset = draw(0, 1);
  const Index size = offset + (rows - 1) * stride + cols;
  const std::vector<float> basis = cosine_basis(width, rank);
  std::vector<float> packed(kernels.serving(dtype).packed_floats(shape)), anchors(count * rank);
  kernels.serving(dtype).pack(shape, basis.data(), packed.data());

  Memory anchored(dtype, size), before(dtype, size), after = before;
  Job job{shape, packed.data(), anchored.at(offset), count, stride, Mode::anchor, anchors.data()};
  if (mode == Mode::restore) run(kernels, {job}, 2);
  job.data = after.at(offset);
  job.mode = mode;
  run(kernels, {job}, 2);

  double error = 0, energy = 0;
  for (Index v = 0; v < count; ++v) {
    const auto at = [&, t = transposed](Index i) { return offset + (t ? i * stride + v : v * stride + i); };
    std::vector<double> coefficients(rank);
    for (Index i = 0; i < width; ++i) {
      const double moved = before.get(at(i)) - (mode == Mode::restore ? anchored.get(at(i)) : 0);
      for (Index j = 0; j < rank; ++j) coefficients[j] += moved * basis[i * rank + j];
      energy += std::pow(before.get(at(i)), 2) + std::pow(moved, 2);
    }
    for (Index i = 0; i < width; ++i) {
      double inside = 0;
      for (Index j = 0; j < rank; ++j) inside += coefficients[j] * basis[i * rank + j];
      error += std::pow(after.get(at(i)) - (mode == Mode::keep ? inside : before.get(at(i)) - inside), 2);
    }
  }
  for (Index i = 0; i < size; ++i) {
    if ((i < offset || (i - offset) % stride >= cols) && after.get(i) != before.get(i)) return false;
  }
  const double bound = dtype == Dtype::f32 ? 5e-6 : dtype == Dtype::bf16 ? 1.2e-2 : 1.5e-3;
  return error <= bound * bound * energy / 2;
}

// The distance of a matrix from the rows in `expected`, relative to their size.
template <class At>
double distance(Memory& found, const std::vector<double>& expected, Index width, At at) {
  double error = 0, energy = 0;
  for (Index i = 0; i < static_cast<Index>(expected.size()); ++i) {
    error += std::pow(found.get(at(i / width, i % width)) - expected[i], 2), energy += std::pow(expected[i], 2);
  }
  return std::sqrt(error / energy);
}

// x -= (x - target) M Mt, or x M Mt without a target. Coefficients below `slack` are damped.
void restore(double* x, const double* target, const std::vector<float>& basis, Index width, Index rank,
             double slack = 0) {
  std::vector<double> coefficients(rank);
  for (Index i = 0; i < width; ++i) {
    for (Index j = 0; j < rank; ++j) coefficients[j] += (x[i] - (target ? target[i] : 0)) * basis[i * rank + j];
  }
  for (double& excess : coefficients) {
    if (std::fabs(excess) < slack) excess *= std::pow(excess / slack, 2);
  }
  for (Index i = 0; i < width; ++i) {
    for (Index j = 0; j < rank; ++j) x[i] -= coefficients[j] * basis[i * rank + j];
  }
}

bool step_passes(const Kernels& kernels, BasisShape shape, Index count, bool by_rows) {
  const auto [width, rank, transposed, dtype] = shape;
  const Index rows = transposed ? width : count, cols = transposed ? count : width;
  const Index stride = cols + draw(0, 1) * draw(1, 9), offset = draw(0, 1);
  const Index size = offset + (rows - 1) * stride + cols;
  const auto at = [&, t = transposed](Index v, Index i) { return offset + (t ? i * stride + v : v * stride + i); };

  // The basis as the weight's own build holds it, and packed from that for each of the two builds.
  std::vector<float> basis = cosine_basis(width, rank), anchors(count * rank);
  const auto packed_for = [&](Dtype matrices) {
    std::vector<float> packed(kernels.serving(matrices).packed_floats(shape));
    kernels.serving(matrices).pack(shape, basis.data(), packed.data());
    return packed;
  };
  const std::vector<float> own = packed_for(dtype);
  kernels.serving(dtype).unpack(shape, own.data(), basis.data());
  const std::vector<float> exact = packed_for(Dtype::f32), rounded = packed_for(Dtype::bf16);
  const bool uses_bf16 = kernels.other_dtypes && dtype != Dtype::f16 && draw(0, 3);

  Memory g(dtype, size), w(dtype, size), m(dtype, size), v(dtype, size, /*is_positive=*/true);
  Memory before[] = {w, m, v}, anchored(dtype, size);
  std::vector<float> moments(count, 3.0f);
  run(kernels, {{shape, own.data(), anchored.at(offset), count, stride, Mode::anchor, anchors.data()}}, 2);
  const bool restores = !by_rows || draw(0, 1);
  const Hyperparameters group{2.0, 0.8, 0.9, 0.25, 0.125 * restores, draw(0, 1) == 1};
  const double step = draw(1, 20), grad_scale = draw(1, 2);
  const auto seed = draw(0, 1) ? std::optional<std::uint32_t>(random_bits()) : std::nullopt;
  const float slack = seed ? 1.5f : 0.0f;
  const Job weight{shape, exact.data(), w.at(offset), count, stride, Mode::restore, anchors.data()};
  run_update(kernels, *rule_named(kernels, by_rows ? "row_adamw" : "adamw"),
             {{weight, uses_bf16 ? rounded.data() : nullptr, g.at(offset), m.at(offset),
               by_rows ? moments.data() : v.at(offset), group, step, grad_scale, seed, slack / headroom(width), restores}},
             2);

  const double bound = dtype == Dtype::bf16 || uses_bf16 ? 1.2e-2 : dtype == Dtype::f32 ? 5e-6 : 1.5e-3;
  const double decay = group.lr * group.weight_decay;
  std::vector<double> expected[3], gradient(width), start(width), target(width);
  const auto mean_square = [&] { return std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0) / gradient.size(); };
  for (Index vector = 0; vector < count; ++vector) {
    for (Index i = 0; i < width; ++i) {
      gradient[i] = g.get(at(vector, i)) / (group.maximize ? -grad_scale : grad_scale);
      start[i] = before[0].get(at(vector, i)), target[i] = anchored.get(at(vector, i));
    }
    const double whole = mean_square();
    restore(gradient.data(), nullptr, basis, width, rank);
    const double moment = group.beta2 * 3 + (1 - group.beta2) * std::max(mean_square(), 1e-3 * whole);
    if (by_rows && !(std::fabs(moments[vector] - moment) <= bound * (moment + whole))) return false;
    std::vector<double> free = target;
    restore(free.data(), nullptr, basis, width, rank);
    if (by_rows && restores) restore(start.data(), target.data(), basis, width, rank, slack);
    for (Index i = 0; i < width; ++i) {
      const double mean = group.beta1 * before[1].get(at(vector, i)) + (1 - group.beta1) * gradient[i];
      const double old = before[2].get(at(vector, i));
      const double square = by_rows ? moment : group.beta2 * old + (1 - group.beta2) * gradient[i] * gradient[i];
      const double update = mean / (1 - std::pow(group.beta1, step)) /
                            (std::sqrt(square / (1 - std::pow(group.beta2, step))) + group.eps);
      expected[0].push_back(start[i] - decay * (start[i] - by_rows * (target[i] - free[i])) - group.lr * update);
      expected[1].push_back(mean), expected[2].push_back(by_rows ? old : square);
    }
    if (!by_rows) restore(&expected[0][vector * width], target.data(), basis, width, rank, slack);
  }
  Memory* after[] = {&w, &m, &v};
  for (int which = 0; which < 3; ++which) {
    for (Index i = 0; i < size; ++i) {
      if ((i < offset || (i - offset) % stride >= cols) && after[which]->get(i) != before[which].get(i)) return false;
    }
    if (!(distance(*after[which], expected[which], width, at) <= bound)) return false;
  }
  return true;
}

// A thread's scratch memory stays at a few megabytes, here for a weight of 206 million elements.
bool scratch_is_small(const Kernels& kernels, const RuleKernel& own, Dtype dtype, bool transposed) {
  const UpdateJob job{{{4096, 128, transposed, dtype}, nullptr, nullptr, 50257}};
  const Panel panel{&job, 0, own.panel_size(job, job.count)};
  return own.scratch_floats(panel, *kernels.products) * sizeof(float) <= 4 << 20;
}

bool gram_passes(const Kernels& kernels, Dtype dtype, Index count, Index width, Index probe_columns) {
  const Index stride = width + draw(0, 3), columns = probe_columns ? probe_columns : width;
  Memory rows(dtype, (count - 1) * stride + width), probe(Dtype::f32, width * probe_columns);
  std::vector<float> factors(count), energies(count), coefficients(count * probe_columns);
  for (float& factor : factors) factor = draw(0, 3) ? 0.125f : 0.0f;
  std::vector<double> sums(width * columns), expected = sums;
  const bool normalize = draw(0, 1);
  add_gram(kernels, {rows.at(0), dtype, count, width, stride, factors.data(), normalize,
                        probe_columns ? static_cast<float*>(probe.at(0)) : nullptr, columns, energies.data(),
                        probe_columns ? coefficients.data() : nullptr, sums.data(), 3.0}, 2);
  for (Index r = 0; r < count; ++r) {
    std::vector<double> x(width), c(columns);
    double energy = 0;
    for (Index i = 0; i < width; ++i) x[i] = rows.get(r * stride + i) * factors[r], energy += x[i] * x[i];
    for (Index j = 0; j < probe_columns; ++j) {
      for (Index i = 0; i < width; ++i) c[j] += x[i] * probe.get(i * columns + j);
    }
    if (!probe_columns) c = x;
    if (std::fabs(energies[r] - energy) > 1e-6 * energy) return false;
    for (Index i = 0; i < width && energy; ++i) {
      for (Index j = 0; j < columns; ++j) expected[i * columns + j] += 3 * x[i] * c[j] / (normalize ? energy : 1);
    }
  }
  double error = 0, size = 0;
  for (Index i = 0; i < width * columns; ++i) {
    if (!probe_columns && i % columns > i / columns) continue;
    error += std::pow(sums[i] - expected[i], 2), size += std::pow(expected[i], 2);
  }
  return error <= 1e-12 * size;
}

}  // namespace

int main(int, char** arguments) {
  const int cases = std::atoi(arguments[1]);
  for (const Kernels* kernels : supported_kernels()) {
    for (int n = 0; n < 12; ++n) {
      if (!scratch_is_small(*kernels, *rule_named(*kernels, n < 6 ? "adamw" : "row_adamw"), static_cast<Dtype>(n % 3), n % 2)) {
        std::printf("%s needs too much scratch memory in case %d\n", kernels->name, n);
        return 1;
      }
    }
    for (int n = 0; n < cases; ++n) {
      // Mostly small and ragged; now and then long enough for several blocks, chains and panels.
      const Index width = n % 50 == 7 ? 33001 : draw(1, n % 5 ? 80 : 700);
      const Index rank = draw(1, std::min<Index>(width, width > 1000 ? 3 : 300));
      const Index count = draw(1, width > 1000 ? 3 : n % 7 ? 30 : 210);
      const BasisShape shape{width, rank, draw(0, 1) == 1, static_cast<Dtype>(n % 3)};
      const Mode mode = static_cast<Mode>(draw(0, 2));
      const bool with_gram = n % 4 == 0 && width < 200;
      if (!passes(*kernels, shape, count, mode) ||
          (n % 2 && !(step_passes(*kernels, shape, count, false) && step_passes(*kernels, shape, count, true))) ||
          (with_gram && !gram_passes(*kernels, shape.dtype, n % 28 ? count : 800, width, draw(0, 1) * draw(1, 90)))) {
        std::printf("%s failed case %d: %ld x %ld, rank %ld\n", kernels->name, n, count, width, rank);
        return 1;
      }
    }
    std::printf("%s\n", kernels->name);
  }
}
