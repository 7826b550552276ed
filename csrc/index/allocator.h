// Best-fit allocation in one arena. Neighbouring holes merge, and a hole can be widened by moving the
// blocks beside it, so a change in the mix of sizes leaves no lasting fragmentation.
#pragma once

#include <functional>
#include <set>
#include <tuple>

#include "containers.h"

namespace kvpool {

class Allocator {
 public:
  static constexpr uint64_t kAlignment = 64;

  Allocator(uint8_t* memory, uint64_t size);

  // A block of `size` bytes that starts on a multiple of `alignment`, or kNone if no hole is large enough.
  // Both are multiples of kAlignment.
  Id allocate(uint64_t size, uint32_t alignment, Id owner);
  void free(Id block);
  uint64_t free_bytes() const { return free_bytes_; }
  uint64_t offset(Id block) const { return blocks_[block].offset; }

  // Widens a large hole by moving one block beside it, bytes and all, into a smaller hole. The block keeps
  // its id. Returns false if no block can move. A hole grows only at the cost of a smaller one, so
  // repeating it ends.
  bool widen(const std::function<bool(Id owner)>& may_move);

  // Zeroes a block, all but `size` bytes that start `skip` bytes into it.
  void zero_around(Id block, uint64_t skip, uint64_t size);
  // Zeroes holes from the offset `next` on, about `work` bytes, and calls `passed` for the owner of each block
  // between them. Returns the offset to go on from, or 0 at the end of what was ever allocated.
  uint64_t wipe_some(uint64_t next, uint64_t work, const std::function<void(Id owner)>& passed);

  size_t bytes() const;
  // Throws unless blocks and holes tile the arena.
  void check() const;

 private:
  struct Block {
    uint64_t offset = 0, size = 0;
    Link by_address;
    Id owner = kNone;  // kNone for a hole
    uint32_t alignment = kAlignment;
  };
  using Hole = std::tuple<uint64_t, uint64_t, Id>;  // size, offset, block

  Hole hole(Id id) const { return {blocks_[id].size, blocks_[id].offset, id}; }
  std::set<Hole>::const_iterator best_fit(uint64_t size, uint32_t alignment) const;
  void carve(Id from, Id block);
  void vacate(Id block);
  void unlink(Id id);

  uint8_t* memory_;
  uint64_t size_, free_bytes_;
  uint64_t untouched_ = 0;  // no block has ever lain beyond this offset
  Id near_wipe_ = kNone;    // a block or hole near where the last wipe stopped
  Slab<Block> blocks_;
  List<Block, &Block::by_address> order_;
  std::set<Hole> holes_;
};

}  // namespace kvpool
