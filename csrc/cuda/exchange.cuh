// The warps that share a panel, its peers, add up their parts of G M through each other's shared memory.
//
// Each peer owns a share of the sums. It gets everyone's terms for that share, adds them in a fixed
// order, and sends the totals to all. A peer sends only after it has read what it was last sent, and
// the next message to it depends on that one, so neither of its two mailboxes is overwritten too soon.
#pragma once

#include "ptx.cuh"

namespace gpm::cuda {

// A lane's four values of one tile of sums.
struct alignas(16) Quad {
  float x[4];
};

template <int Tiles>
class Exchange {
  static constexpr int kQuads = 32 * Tiles;

 public:
  struct Mailbox {
    Barrier full;
    Quad quads[kQuads];
  };
  struct Mailboxes {
    Mailbox terms, totals;
  };

  // Each block of the cluster has 2^`warp_bits` of the peers, side by side. `all` has room for every warp.
  GPM_DEVICE Exchange(Mailboxes* all, int warp, int block, int warp_bits, int blocks, Lane lane)
      : own_(all + warp),
        first_(all + (warp >> warp_bits << warp_bits)),
        warp_bits_(warp_bits),
        peer_((block << warp_bits) + warp % (1 << warp_bits)),
        peers_(blocks << warp_bits),
        share_bits_(log2_of(kQuads) - log2_of(peers_)),
        lane_(lane) {
    if (lane.index == 0) init_barrier(&own_->terms.full), init_barrier(&own_->totals.full);
  }

  GPM_DEVICE int peer() const { return peer_; }

  // Returns the totals by tile and lane, until the next call. Their owners first pass each to `finish`.
  template <class Finish>
  GPM_DEVICE const Quad* add_up(const Quad* sums, Finish finish) {
    sync_warp();  // every lane has read the last totals before any sends again
    const int share = 1 << share_bits_, lane = opaque(lane_.index);
    if (lane == 0) {
      expect_bytes(&own_->terms.full, sizeof(Quad) * kQuads);
      expect_bytes(&own_->totals.full, sizeof(Quad) * kQuads);
    }
    GPM_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      const int quad = 32 * tile + lane;
      send(quad >> share_bits_, &Mailboxes::terms, peer_ * share + (quad & (share - 1)), sums[tile]);
    }
    await_barrier(&own_->terms.full, phase_);
    // With a share of under 32, several lanes work on each total, and take turns at the peers.
    const int first = lane >> share_bits_, step = share < 32 ? 32 >> share_bits_ : 1;
    GPM_NO_UNROLL for (int i = lane & (share - 1); i < share; i += 32) {
      Quad total{};
      _Pragma("unroll(4)") for (int peer = first; peer < peers_; peer += step) {
        const Quad term = own_->terms.quads[peer * share + i];
        GPM_UNROLL for (int j = 0; j < 4; ++j) total.x[j] += term.x[j];
      }
      GPM_NO_UNROLL for (int lanes = share; lanes < 32; lanes *= 2) {
        GPM_UNROLL for (float& x : total.x) x += shuffle_xor(x, lanes);
      }
      const int quad = peer_ * share + i;
      finish(total, quad / 32, Lane{quad % 32});
      GPM_NO_UNROLL for (int peer = first; peer < peers_; peer += step) send(peer, &Mailboxes::totals, quad, total);
    }
    await_barrier(&own_->totals.full, phase_);
    phase_ ^= 1;
    return own_->totals.quads;
  }

 private:
  GPM_DEVICE void send(int peer, Mailbox Mailboxes::*which, int place, const Quad& quad) const {
    Mailbox& box = first_[peer & ((1 << warp_bits_) - 1)].*which;
    send_async(peer >> warp_bits_, box.quads + place, quad.x, &box.full);
  }

  Mailboxes *own_, *first_;
  int warp_bits_, peer_, peers_, share_bits_;
  int phase_ = 0;
  Lane lane_;
};

}  // namespace gpm::cuda
