// Cuts all jobs into panels and deals them out in one parallel region.
#include <omp.h>

#include <atomic>
#include <memory>
#include <new>

#include "common.h"

namespace gpm {
namespace {

// In multiply-adds. Memory traffic costs about as much as a rank of 16.
double cost_per_vector(const Job& job) {
  return static_cast<double>(job.basis.width) * static_cast<double>(job.basis.rank + 16);
}

constexpr double kCostWorthAThread = 2e5;

// No panel is more than a thread's share of the work that is left, so the threads finish together.
std::vector<Panel> cut(const Kernels& kernels, const std::vector<Job>& jobs, double cost, int threads) {
  std::vector<Panel> panels;
  for (const Job& job : jobs) {
    const double fair = threads == 1 ? job.count : cost / threads / cost_per_vector(job);
    const Index share = static_cast<Index>(std::clamp<double>(fair, 1, std::max<Index>(job.count, 1)));
    for (Index first = 0, size = 0; first < job.count; first += size) {
      size = std::min(kernels.serving(job.basis.dtype).panel_size(job, share), job.count - first);
      panels.push_back({&job, first, size});
    }
    cost -= cost_per_vector(job) * job.count;
  }
  return panels;
}

struct AlignedDelete {
  void operator()(float* p) const { ::operator delete(p, std::align_val_t{kLineBytes}); }
};

using Scratch = std::unique_ptr<float, AlignedDelete>;

Scratch allocate(Index floats) {
  return Scratch(static_cast<float*>(::operator new(floats * sizeof(float), std::align_val_t{kLineBytes})));
}

}  // namespace

void run(const Kernels& kernels, const std::vector<Job>& jobs, int threads) {
  double cost = 0;
  for (const Job& job : jobs) cost += cost_per_vector(job) * job.count;
  if (cost < kCostWorthAThread) threads = 1;
  const std::vector<Panel> panels = cut(kernels, jobs, cost, threads);
  if (panels.empty()) return;

  // Whatever can throw happens here, before the first write and outside the parallel region.
  Index floats = 0;
  for (const Panel& panel : panels) {
    floats = std::max(floats, kernels.serving(panel.job->basis.dtype).scratch_floats(panel));
  }
  std::vector<Scratch> scratch(std::min<std::size_t>(threads, panels.size()));
  for (auto& buffer : scratch) buffer = allocate(floats);

  // A thread claims its next panel early, so that it can prefetch it.
  std::atomic<std::size_t> claimed{0};
#pragma omp parallel num_threads(threads) if (scratch.size() > 1)
  {
    const std::size_t me = omp_get_thread_num();
    const std::size_t team = omp_get_num_threads();
    for (std::size_t now = me; now < panels.size();) {
      const std::size_t next = team + claimed++;
      const Kernels& own = kernels.serving(panels[now].job->basis.dtype);
      own.run_panel(panels[now], next < panels.size() ? &panels[next] : nullptr, scratch[me].get());
      now = next;
    }
  }
}

void add_moments(const Kernels& kernels, const MomentJob& job, int threads) {
  std::vector<Index> kept;
  for (Index row = 0; row < job.count; ++row) {
    if (job.factors[row] != 0) kept.push_back(row);
  }
  const Index count = static_cast<Index>(kept.size());
  const Index columns = round_up(job.width, kMomentStrip) + (job.probe ? round_up(job.columns, kMomentStrip) : 0);
  const Scratch scratch = allocate(std::min(count, kMomentPanel) * columns);
#pragma omp parallel num_threads(threads) if (1.0 * count * job.width * job.columns >= kCostWorthAThread)
  kernels.serving(Dtype::f32).run_moments(job, kept.data(), count, scratch.get());
}

}  // namespace gpm
