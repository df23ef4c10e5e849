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
template <class Jobs, class PanelSize>
std::vector<Panel> cut(const Jobs& jobs, double cost, int threads, PanelSize panel_size) {
  std::vector<Panel> panels;
  for (const Job& job : jobs) {
    const double fair = threads == 1 ? job.count : cost / threads / cost_per_vector(job);
    const Index share = static_cast<Index>(std::clamp<double>(fair, 1, std::max<Index>(job.count, 1)));
    for (Index first = 0, size = 0; first < job.count; first += size) {
      size = std::min(panel_size(job, share), job.count - first);
      panels.push_back({&job, first, size});
    }
    cost -= cost_per_vector(job) * job.count;
  }
  return panels;
}

// Returns where each batch of neighbouring panels begins, and where the last one ends. Threads that
// work side by side lose much time, since each one's prefetches take cache lines from the other.
// Batches shrink with the work that is left.
std::vector<std::size_t> batch_bounds(const std::vector<Panel>& panels, double cost, int threads) {
  std::vector<std::size_t> bounds;
  double room = 0;
  for (std::size_t at = 0; at < panels.size(); ++at) {
    const double own = cost_per_vector(*panels[at].job) * panels[at].count;
    if (at == 0 || own > room) {
      bounds.push_back(at);
      room = cost / (4 * threads);
    }
    room -= own;
    cost -= own;
  }
  bounds.push_back(panels.size());
  return bounds;
}

struct AlignedDelete {
  void operator()(float* p) const { ::operator delete(p, std::align_val_t{kLineBytes}); }
};

using Scratch = std::unique_ptr<float, AlignedDelete>;

Scratch allocate(Index floats) {
  return Scratch(static_cast<float*>(::operator new(floats * sizeof(float), std::align_val_t{kLineBytes})));
}

template <class Jobs, class PanelSize, class ScratchFloats, class RunPanel>
void run_panels(const Jobs& jobs, int threads, PanelSize panel_size, ScratchFloats scratch_floats, RunPanel run_panel) {
  double cost = 0;
  for (const Job& job : jobs) cost += cost_per_vector(job) * job.count;
  if (cost < kCostWorthAThread) threads = 1;
  const std::vector<Panel> panels = cut(jobs, cost, threads, panel_size);
  if (panels.empty()) return;
  const std::vector<std::size_t> bounds = batch_bounds(panels, cost, threads);
  const std::size_t batches = bounds.size() - 1;

  // Whatever can throw happens here, before the first write and outside the parallel region.
  Index floats = 0;
  for (const Panel& panel : panels) floats = std::max(floats, scratch_floats(panel));
  std::vector<Scratch> scratch(std::min<std::size_t>(threads, batches));
  for (auto& buffer : scratch) buffer = allocate(floats);

  // Only a panel of the same kind is prefetched.
  const auto run_before = [&](const Panel& panel, const Panel* next, float* own) {
    const BasisShape& now = panel.job->basis;
    const bool is_alike = next && next->job->basis.dtype == now.dtype && next->job->basis.transposed == now.transposed;
    run_panel(panel, is_alike ? next : nullptr, own);
  };

  // A thread claims its next batch one panel early, so that it can prefetch it.
  std::atomic<std::size_t> claimed{0};
#pragma omp parallel num_threads(threads) if (scratch.size() > 1)
  {
    const std::size_t me = omp_get_thread_num();
    const std::size_t running = omp_get_num_threads();
    for (std::size_t batch = me; batch < batches;) {
      const std::size_t last = bounds[batch + 1] - 1;
      for (std::size_t at = bounds[batch]; at < last; ++at) run_before(panels[at], &panels[at + 1], scratch[me].get());
      batch = running + claimed++;
      run_before(panels[last], batch < batches ? &panels[bounds[batch]] : nullptr, scratch[me].get());
    }
  }
}

}  // namespace

void run(const Kernels& kernels, const std::vector<Job>& jobs, int threads) {
  run_panels(
      jobs, threads,
      [&](const Job& job, Index share) { return kernels.serving(job.basis.dtype).panel_size(job, share); },
      [&](const Panel& panel) { return kernels.serving(panel.job->basis.dtype).scratch_floats(panel); },
      [&](const Panel& panel, const Panel* next, float* scratch) {
        kernels.serving(panel.job->basis.dtype).run_panel(panel, next, scratch);
      });
}

const RuleKernel* rule_named(const Kernels& kernels, const std::string& name) {
  const RuleKernel* rule = kernels.serving(Dtype::f32).rules;
  while (rule->name && name != rule->name) ++rule;
  return rule->name ? rule : nullptr;
}

void run_update(const Kernels& kernels, const RuleKernel& rule, const std::vector<UpdateJob>& jobs, int threads) {
  const Products& bf16 = *kernels.serving(Dtype::bf16).products;
  run_panels(
      jobs, threads, rule.panel_size, [&](const Panel& panel) { return rule.scratch_floats(panel, bf16); },
      [&](const Panel& panel, const Panel* next, float* scratch) { rule.run_panel(panel, next, bf16, scratch); });
}

void add_gram(const Kernels& kernels, const GramJob& job, int threads) {
  std::vector<Index> kept;
  for (Index row = 0; row < job.count; ++row) {
    if (job.factors[row] != 0) kept.push_back(row);
  }
  const Index count = static_cast<Index>(kept.size());
  const Index columns = round_up(job.width, kGramStrip) + (job.probe ? round_up(job.columns, kGramStrip) : 0);
  const Scratch scratch = allocate(std::min(count, kGramPanel) * columns);
#pragma omp parallel num_threads(threads) if (1.0 * count * job.width * job.columns >= kCostWorthAThread)
  kernels.serving(Dtype::f32).run_gram(job, kept.data(), count, scratch.get());
}

}  // namespace gpm
