// What the backward pass needs from its kernel, which is compiled once for each instruction set.
#pragma once

#include <atomic>
#include <thread>

#include "core/backward_call.hpp"
#include "core/portable/key_planner.hpp"
#include "core/portable/planner.hpp"
#include "cpu/kernel.hpp"

namespace onepass::cpu {

/// Entries in the workspace for each row of q or k. A head's tokens are adjacent.
template <typename Entry>
struct RowTable {
  Entry* data = nullptr;
  Offset heads = 0;
  Offset tokens = 0;
  Offset width = 1;

  [[nodiscard]] Entry* at(const Span& span, int token, int head) const {
    return data + ((span.batch * heads + head) * tokens + span.first_row + token) * width;
  }
};

struct BackwardPass {
  const BackwardCall& call;
  RowTable<float> dq;     ///< Sums that lack the scale. A row is padded to the kernel's vectors.
  RowTable<float> delta;  ///< dout · out - dlse
};

/// Some keys of one KV head. The item owns their dk and dv, and adds their share to dq.
///
/// The items of a head add to a row of dq in the order of their keys, which is why the number of
/// threads changes no bit. Each goes from its last query to its first, so an item seldom waits: it
/// starts on queries that the one before has left behind, or does not have.
struct KeyTask : KeyItem {
  /// How many of the sequence's last queries this item, and the one before it, are done with.
  std::atomic<int>* progress = nullptr;
  const std::atomic<int>* earlier_progress = nullptr;

  /// Those that see any of the keys. Here a tile is one query.
  [[nodiscard]] Range queries() const { return tiles; }

  void wait_for_rows_from(int query) const {
    if (earlier_progress == nullptr) return;
    while (earlier_progress->load(std::memory_order_acquire) < sequence.queries.length - query) {
      std::this_thread::yield();
    }
  }

  void release_rows_from(int query) const {
    progress->store(sequence.queries.length - query, std::memory_order_release);
  }
};

/// A block of dbias. Along an axis that the bias is broadcast over, it has one entry.
struct BiasItem {
  int entry = 0;
  int head = 0;
  Range queries;
  Range keys;
};

/// The steps, each of which is over before the next starts.
struct BackwardKernel {
  int lanes;
  /// Fills delta, and clears the sums of dq.
  void (*prepare_queries)(const BackwardPass& pass, const WorkItem& item);
  void (*visit_keys)(const BackwardPass& pass, const KeyTask& item, Scratch& scratch);
  /// Writes dq, padding included.
  void (*finish_queries)(const BackwardPass& pass, const WorkItem& item);
  void (*sum_bias_gradient)(const BackwardPass& pass, const BiasItem& item, Scratch& scratch);
};

}  // namespace onepass::cpu
