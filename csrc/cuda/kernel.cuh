// The kernel for any layer and chip. One launch serves every layer in a table.
//
// A block takes a panel of vectors, and its warps, eight or four, take turns along d, a chunk each. A warp
// copies its chunks asynchronously into a ring of its own in shared memory, so the sweeps need no
// barrier between warps. The first sweep sums G M in registers. The second goes back and updates G,
// starting with the chunks that are still in the ring: a panel that fits is read once, and of a
// larger one only the start is read again, most recent part first, while it is likely in L2.
#pragma once

#include "coefficients.cuh"
#include "table.cuh"

namespace gpm::cuda {

constexpr int kMostInFlight = 4;  // chunks, for each warp

// Each turn of a sweep commits one group of copies, even an empty one, so the count is constant.
GPM_DEVICE void await_oldest(int in_flight) {
  switch (in_flight) {
    case 1: wait_copies<0>(); break;
    case 2: wait_copies<1>(); break;
    case 3: wait_copies<2>(); break;
    default: wait_copies<kMostInFlight - 1>();
  }
  sync_warp();  // each lane has waited only for its own copies
}

// A warp's view of the panel. Its turn t is the panel's chunk t * warp.count + warp.index.
template <class Tile>
class Sweeps {
 public:
  GPM_DEVICE Sweeps(const Layer& layer, int first_vector, int slots, Warp warp, Lane lane)
      : chunks_(layer, first_vector, lane),
        slots_(slots),
        in_flight_(slots < kMostInFlight ? slots : kMostInFlight),
        turns_((chunks_in(layer) + warp.count - 1 - warp.index) / warp.count),
        warp_(warp),
        lane_(lane) {}

  static GPM_DEVICE int chunks_in(const Layer& layer) {
    return (layer.width + Tile::kChunkWidth - 1) / Tile::kChunkWidth;
  }

  GPM_DEVICE void sum(Sums<Tile>& sums, const Unit* packed) const {
    if (turns_ == 0) return;
    GPM_NO_UNROLL for (int turn = 0; turn < in_flight_; ++turn) fetch(turn, turn, turn < turns_);
    BasisQueue<Tile> basis(packed, chunk(0), lane_);
    GPM_NO_UNROLL for (int turn = 0, place = 0; turn < turns_; ++turn, place = wrapped(place + 1)) {
      basis.begin_chunk(turn + 1 < turns_ ? warp_.count : 0);
      await_oldest(in_flight_);
      sum_chunk(sums, chunks_, slot(place), basis);
      sync_warp();  // the slot may now be filled again
      fetch(turn + in_flight_, wrapped(place + in_flight_), turn + in_flight_ < turns_);
    }
  }

  // With `overwrite` the old values count as zeros, and are not read again.
  GPM_DEVICE void update(const Coefficients<Tile>& coefficients, bool overwrite, const Unit* packed) const {
    if (turns_ == 0) return;
    BasisQueue<Tile> basis(packed, chunk(turns_ - 1), lane_);
    GPM_NO_UNROLL for (int turn = turns_ - 1, place = turn % slots_; turn >= 0; --turn) {
      basis.begin_chunk(turn ? -warp_.count : 0);
      await_oldest(in_flight_);
      if (overwrite) chunks_.clear(slot(place));
      update_chunk(coefficients, chunks_, slot(place), basis);
      sync_warp();  // fragments and whole units belong to different lanes
      chunks_.write_back(chunk(turn), slot(place));
      // Each lane fills again only what it has just written back.
      fetch(turn - slots_, place, turn >= slots_ && !overwrite);
      place = (place ? place : slots_) - 1;
    }
  }

 private:
  GPM_DEVICE int chunk(int turn) const { return turn * warp_.count + warp_.index; }

  // Turn t has place t % slots in the ring. The sweeps count it along, which saves a division.
  GPM_DEVICE int wrapped(int place) const { return place < slots_ ? place : place - slots_; }
  GPM_DEVICE Slot slot(int place) const {
    return {Tile::kCoefficientBytes + (warp_.index * slots_ + place) * Tile::kSlotBytes};
  }

  GPM_DEVICE void fetch(int turn, int place, bool needed) const {
    if (needed) chunks_.fetch(chunk(turn), slot(place));
    commit_copies();
  }

  Chunks<Tile> chunks_;
  int slots_, in_flight_, turns_;
  Warp warp_;
  Lane lane_;
};

template <class Tile>
__global__ void __launch_bounds__(kMostThreads, Tile::kLeastBlocks) project_kernel(GPM_BY_VALUE(Table) table) {
  const int index = find_layer(table, block_index());
  const Layer& layer = table.layers[index];
  const int first_vector = (block_index() - table.first_panel[index]) * Tile::kPanel;
  const Warp warp{warp_index(), table.config.warps};
  const Lane lane{thread_index() % 32};
  float* total = reinterpret_cast<float*>(shared_memory());
  const Unit* packed = static_cast<const Unit*>(layer.packed);
  const Sweeps<Tile> sweeps(layer, first_vector, table.config.slots, warp, lane);

  Sums<Tile> sums;
  sweeps.sum(sums, packed);
  add_across_warps(sums, total, warp, lane);
  if (layer.mode == Mode::restore || layer.mode == Mode::anchor) {
    meet_anchors<Tile>(layer, first_vector, total, 32 * warp.count);
    if (layer.mode == Mode::anchor) return;
    sync_block();  // every warp reads all the coefficients
  }
  const bool overwrite = layer.mode == Mode::keep;
  sweeps.update(take_coefficients<Tile>(total, overwrite ? layer.gain : -layer.gain, lane), overwrite,
                packed + Sweeps<Tile>::chunks_in(layer) * BasisQueue<Tile>::kChunkUnits);
}

}  // namespace gpm::cuda
