#include "allocator.h"

namespace kvpool {

namespace {
constexpr int kHolesTried = 16;
// Passing a block takes about as long as zeroing this many bytes.
constexpr uint64_t kBlockWork = 1024;

uint64_t padding(uint64_t offset, uint32_t alignment) { return -offset % alignment; }
}  // namespace

Allocator::Allocator(uint8_t* memory, uint64_t size) : memory_(memory), size_(size), free_bytes_(size) {
  Id all = blocks_.add();
  blocks_[all].size = size;
  order_.append(blocks_, all);
  holes_.insert(hole(all));
}

// A hole of about the block's size fits only if it happens to be aligned, so only a few of those are tried.
std::set<Allocator::Hole>::const_iterator Allocator::best_fit(uint64_t size, uint32_t alignment) const {
  auto fit = holes_.lower_bound({size, 0, kNone});
  for (int tried = 0; fit != holes_.end() && tried < kHolesTried; ++fit, ++tried) {
    if (padding(std::get<1>(*fit), alignment) + size <= std::get<0>(*fit)) return fit;
  }
  return holes_.lower_bound({size + alignment - kAlignment, 0, kNone});
}

Id Allocator::allocate(uint64_t size, uint32_t alignment, Id owner) {
  auto fit = best_fit(size, alignment);
  if (fit == holes_.end()) return kNone;
  Id id = blocks_.add();
  blocks_[id].size = size;
  blocks_[id].alignment = alignment;
  blocks_[id].owner = owner;
  carve(std::get<2>(*fit), id);
  return id;
}

void Allocator::free(Id block) {
  vacate(block);
  blocks_.drop(block);
}

bool Allocator::widen(const std::function<bool(Id)>& may_move) {
  int tried = 0;
  for (auto wide = holes_.rbegin(); wide != holes_.rend() && tried < kHolesTried; ++wide, ++tried) {
    Link beside = blocks_[std::get<2>(*wide)].by_address;
    for (Id id : {beside.next, beside.prev}) {
      if (!id || !may_move(blocks_[id].owner)) continue;
      Block& block = blocks_[id];
      auto fit = best_fit(block.size, block.alignment);
      if (fit == holes_.end() || *fit >= *wide) continue;
      Id target = blocks_.add();
      blocks_[target].size = block.size;
      blocks_[target].alignment = block.alignment;
      blocks_[target].owner = block.owner;
      carve(std::get<2>(*fit), target);
      std::memcpy(memory_ + offset(target), memory_ + block.offset, block.size);
      vacate(id);
      block.offset = offset(target);
      order_.insert(blocks_, target, id);
      unlink(target);
      blocks_.drop(target);
      return true;
    }
  }
  return false;
}

// Places `block` as near the start of the hole `from` as its alignment allows.
void Allocator::carve(Id from, Id block) {
  Block& rest = blocks_[from];
  holes_.erase(hole(from));
  if (uint64_t skipped = padding(rest.offset, blocks_[block].alignment)) {
    Id front = blocks_.add();
    blocks_[front].offset = rest.offset;
    blocks_[front].size = skipped;
    order_.insert(blocks_, rest.by_address.prev, front);
    holes_.insert(hole(front));
    rest.offset += skipped;
    rest.size -= skipped;
  }
  blocks_[block].offset = rest.offset;
  order_.insert(blocks_, rest.by_address.prev, block);
  rest.offset += blocks_[block].size;
  rest.size -= blocks_[block].size;
  free_bytes_ -= blocks_[block].size;
  untouched_ = std::max(untouched_, rest.offset);
  if (rest.size) {
    holes_.insert(hole(from));
  } else {
    unlink(from);
    blocks_.drop(from);
  }
}

// Takes `block` out of the arena and leaves a hole.
void Allocator::vacate(Id block) {
  Id id = blocks_.add();
  Block& gap = blocks_[id];
  gap.offset = blocks_[block].offset;
  gap.size = blocks_[block].size;
  free_bytes_ += gap.size;
  order_.insert(blocks_, block, id);
  unlink(block);
  for (Id other : {gap.by_address.prev, gap.by_address.next}) {
    if (!other || blocks_[other].owner) continue;
    holes_.erase(hole(other));
    gap.offset = std::min(gap.offset, blocks_[other].offset);
    gap.size += blocks_[other].size;
    unlink(other);
    blocks_.drop(other);
  }
  holes_.insert(hole(id));
}

void Allocator::unlink(Id id) {
  if (near_wipe_ == id) near_wipe_ = blocks_[id].by_address.prev;
  order_.erase(blocks_, id);
}

void Allocator::zero_around(Id block, uint64_t skip, uint64_t size) {
  uint8_t* start = memory_ + offset(block);
  std::memset(start, 0, skip);
  std::memset(start + skip + size, 0, blocks_[block].size - skip - size);
}

uint64_t Allocator::wipe_some(uint64_t next, uint64_t work, const std::function<void(Id)>& passed) {
  Id& id = near_wipe_;
  if (!id || !next) id = order_.first;
  while (blocks_[id].offset > next) id = blocks_[id].by_address.prev;
  for (uint64_t done = 0; next < untouched_; done += kBlockWork) {
    if (done >= work && next) return next;
    while (blocks_[id].offset + blocks_[id].size <= next) id = blocks_[id].by_address.next;
    uint64_t length = std::min(blocks_[id].offset + blocks_[id].size, untouched_) - next;
    if (blocks_[id].owner) {
      passed(blocks_[id].owner);
    } else {
      done += length = std::min(length, std::max(work, kAlignment));
      std::memset(memory_ + next, 0, length);
    }
    next += length;
  }
  return 0;
}

size_t Allocator::bytes() const {
  constexpr size_t kTreeNode = sizeof(Hole) + 5 * sizeof(void*);
  return blocks_.bytes() + holes_.size() * kTreeNode;
}

void Allocator::check() const {
  uint64_t end = 0, free = 0, holes = 0;
  for (Id id = order_.first; id; id = blocks_[id].by_address.next) {
    const Block& block = blocks_[id];
    require(block.offset == end && end % block.alignment == 0, "blocks overlap or leave a gap");
    end += block.size;
    if (block.owner) continue;
    require(holes_.count(hole(id)), "a hole is not listed");
    require(!block.by_address.next || blocks_[block.by_address.next].owner, "two holes did not merge");
    free += block.size;
    ++holes;
  }
  require(end == size_ && holes == holes_.size(), "blocks do not cover the arena");
  require(free == free_bytes_, "holes are miscounted");
}

}  // namespace kvpool
