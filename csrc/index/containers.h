// Compact containers. Items live in a Slab and refer to each other by 32-bit id, so that lists and hash
// tables cost a few bytes per item and no allocation.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <utility>
#include <vector>

namespace kvpool {

using Id = uint32_t;
constexpr Id kNone = 0;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

inline uint64_t load64(const uint8_t* bytes) {
  uint64_t value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

inline uint64_t mix(uint64_t state, uint64_t word) {
  __uint128_t product = __uint128_t(state ^ word ^ 0x2545f4914f6cdd1dULL) * 0x9e3779b97f4a7c15ULL;
  return uint64_t(product) ^ uint64_t(product >> 64);
}

// Memory straight from the kernel, in huge pages where it has them: a large index is bound by misses of the TLB.
template <class T>
struct Mapped {
  using value_type = T;

  T* allocate(size_t count) {
    void* memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    madvise(memory, count * sizeof(T), MADV_HUGEPAGE);
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t count) { munmap(memory, count * sizeof(T)); }
  bool operator==(const Mapped&) const { return true; }
  bool operator!=(const Mapped&) const { return false; }
};

template <class T>
using Array = std::vector<T, Mapped<T>>;

// Items never move, and a dropped one reads as T{}. So does the item kNone.
template <class T>
class Slab {
 public:
  Slab() { add(); }
  Slab(const Slab&) = delete;
  T& operator[](Id id) const { return pages_[id / kPage][id % kPage]; }
  Id end() const { return end_; }
  size_t size() const { return end_ - 1 - unused_.size(); }
  size_t bytes() const { return end_ * sizeof(T) + unused_.size() * sizeof(Id); }

  Id add() {
    if (!unused_.empty()) {
      Id id = unused_.back();
      unused_.pop_back();
      return id;
    }
    if (end_ % kPage == 0) pages_.emplace_back().reserve(kPage);
    pages_.back().emplace_back();
    return end_++;
  }

  void drop(Id id) {
    (*this)[id] = T{};
    unused_.push_back(id);
  }

 private:
  static constexpr Id kPage = sizeof(T) < 16 ? 1 << 19 : 1 << 17;  // a whole number of huge pages
  mutable std::vector<Array<T>> pages_;
  std::deque<Id> unused_;  // a vector would stall its caller as it grows
  Id end_ = 0;
};

struct Link {
  Id prev = kNone, next = kNone;
};

// A doubly linked list through one Link member of its items.
template <class T, Link T::*link>
struct List {
  Id first = kNone, last = kNone;

  // Puts `id` after `prev`, or first if that is kNone.
  void insert(Slab<T>& items, Id prev, Id id) {
    Id& before = prev ? (items[prev].*link).next : first;
    items[id].*link = {prev, before};
    (before ? (items[before].*link).prev : last) = id;
    before = id;
  }

  void append(Slab<T>& items, Id id) { insert(items, last, id); }

  void erase(Slab<T>& items, Id id) {
    auto [prev, next] = items[id].*link;
    (prev ? (items[prev].*link).next : first) = next;
    (next ? (items[next].*link).prev : last) = prev;
    items[id].*link = {};
  }
};

// A hash table chained through one Id member of its items. It grows by linear hashing, a bucket at a time,
// since rehashing millions of items at once would stall every client for a second.
template <class T, Id T::*chain, uint64_t (T::*hash)() const>
class Table {
 public:
  size_t bytes() const { return buckets_.bytes(); }
  Id first(uint64_t code) const { return buckets_[slot(code)]; }
  void prefetch(uint64_t code) const { __builtin_prefetch(&buckets_[slot(code)]); }

  template <class Match>
  Id find(const Slab<T>& items, uint64_t code, Match matches) const {
    Id id = first(code);
    while (id && !matches(items[id])) id = items[id].*chain;
    return id;
  }

  void insert(Slab<T>& items, Id id) {
    for (++size_; 4 * size_ > 3 * size_t{buckets_.end()};) split(items);
    push(items, id);
  }

  // Does nothing if the item is not in the table.
  void erase(Slab<T>& items, Id id) {
    Id* at = &buckets_[slot((items[id].*hash)())];
    while (*at && *at != id) at = &(items[*at].*chain);
    if (!*at) return;
    *at = items[id].*chain;
    --size_;
  }

 private:
  Id slot(uint64_t code) const {
    Id wide = code & (2 * half_ - 1);
    return wide < buckets_.end() ? wide : wide - half_;
  }

  void push(Slab<T>& items, Id id) {
    Id& bucket = buckets_[slot((items[id].*hash)())];
    items[id].*chain = bucket;
    bucket = id;
  }

  // Adds a bucket, and shares the items of its older twin between the two.
  void split(Slab<T>& items) {
    if (buckets_.end() == 2 * half_) half_ *= 2;
    Id twin = buckets_.add() - half_;
    for (Id id = std::exchange(buckets_[twin], kNone), next; id; id = next) {
      next = items[id].*chain;
      push(items, id);
    }
  }

  Slab<Id> buckets_;
  Id half_ = 1;  // a power of two; there are between this many buckets and twice as many
  size_t size_ = 0;
};

}  // namespace kvpool
