// The objects of a store: where they lie, who has leased them, and which go when room is needed.
// Not thread-safe. Keys are those of kvpool/keys.py, joined in one buffer.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "allocator.h"
#include "policy.h"

namespace kvpool {

constexpr size_t kKeyBytes = 48;
constexpr int64_t kMissing = -1, kPresent = -2;

// The objects of a lease. Until it is committed or released, their bytes are neither moved nor reused.
using Ticket = std::vector<Id>;

struct Loan {
  std::vector<int64_t> offsets;  // per key; or kMissing, or kPresent
  Ticket ticket;
};

struct Usage {
  uint64_t used = 0;      // bytes of committed objects, with those removed but still leased
  uint64_t reserved = 0;  // bytes being written
  uint64_t leased = 0;    // the part of `used` that is being read
  uint64_t objects = 0, leases = 0;
  uint64_t evicted = 0, expired = 0, refused = 0, moved = 0;  // objects so far
};

class Index {
 public:
  using Keys = std::string_view;
  struct Space {
    uint64_t objects = 0, bytes = 0;  // reservations included
  };
  using Spaces = std::map<std::string, Space, std::less<>>;

  static constexpr uint64_t kMaxObjects = 1 << 26;
  static constexpr size_t kMaxNamespaces = 4096;

  // For a store that places objects itself: each costs its size plus `overhead`, and every offset is 0.
  Index(uint64_t capacity, uint64_t overhead);
  // For objects in an arena. Each has `header` bytes of its own before its offset. If it has `paged_from`
  // bytes or more with those, it starts on a page and owns the rest of its last one, as direct I/O needs.
  Index(uint8_t* memory, uint64_t size, uint64_t header = 0, uint64_t paged_from = UINT64_MAX);

  // A rule governs the chunks first written after it. A quota or an expiry of 0 is none.
  void set_rule(std::string_view space, uint64_t quota, double expiry, bool pinned);
  void set_expiry(double seconds) { rules_[0].expiry = seconds; }

  // Per key, 1 if it can be acquired. The policy sees a lookup, but not a peek.
  std::string peek(Keys keys);
  std::string lookup(Keys keys);
  // A prompt evicts its own earlier chunks only as a last resort, and only if another tier `has_copies`.
  Loan reserve(Keys keys, bool has_copies);
  // `is_use` is false for a read that the policy should not see.
  Loan acquire(Keys keys, bool is_use);
  // Publishes a reservation, and returns the keys that were not removed meanwhile.
  std::string commit(const Ticket& ticket);
  void release(const Ticket& ticket);
  // Lets others write the keys of a stalled reservation. Its memory stays leased.
  void disown(const Ticket& ticket);

  void remove(Keys keys);
  // Drops a namespace's chunks and their history, and returns how many objects went.
  uint64_t clear(std::string_view space);
  // Does a part of that, of about `work` chunks and objects. `next` starts at 1, and is kNone after the last.
  uint64_t clear_some(std::string_view space, Id& next, uint64_t work);
  void evict(uint64_t bytes);
  // Sets the clock, in seconds from any start near the first call, and drops what has expired.
  void expire(double now);
  // The keys of committed objects that went since the last call, whatever the cause.
  std::string take_evicted(bool one_per_chunk);

  // The keys of whole chunks that were used after `tick`, the latest first, until there are `most`.
  std::string used_since(uint64_t tick, size_t most) const;
  uint64_t tick() const { return policy_.tick(); }

  uint64_t capacity() const { return capacity_; }
  uint64_t free() const {
    return allocator_ ? allocator_->free_bytes() : capacity_ - usage_.used - usage_.reserved;
  }
  const Usage& usage() const { return usage_; }
  const Spaces& spaces() const { return spaces_; }
  size_t history() const { return policy_.history(); }
  size_t bytes() const;
  // Throws unless every count agrees with the objects, and free plus used plus reserved is the capacity.
  void check() const;

 private:
  struct Object {
    uint8_t part[kKeyBytes - kStemBytes] = {};
    Id chunk = kNone;  // kNone once removed, while leases keep its memory
    Id chain = kNone, block = kNone;
    Link siblings;
    uint32_t loans : 31, committed : 1;

    Object() : loans(0), committed(0) {}
    uint64_t hash() const { return mix(mix(0, chunk), load64(part)); }
  };
  struct Contents {
    List<Object, &Object::siblings> objects;
    uint64_t bytes = 0;
  };
  struct Rule {
    std::string space;
    uint64_t quota = 0;
    double expiry = 0;
    bool pinned = false;
  };

  void prefetch(Keys keys, size_t index) const;
  template <class Visit>
  void for_each(Keys keys, Visit visit);
  Id find(Id chunk, const uint8_t* part) const;
  std::string key_of(Id object) const;
  uint64_t cost(const uint8_t* part) const;
  uint32_t alignment(const uint8_t* part) const;
  int64_t offset(Id object) const;
  uint16_t group_of(std::string_view space) const;
  uint64_t bytes_of(std::string_view space) const;
  void check_ticket(const Ticket& ticket) const;

  Id create(Id chunk, const uint8_t* part, bool has_copies);
  bool make_room(Id object, const uint8_t* part, Id chunk, bool has_copies);
  bool evict_one(int group);
  bool evict_ancestor(Id chunk);
  bool is_busy(Id chunk) const;
  uint64_t drop_chunk(Id chunk);
  void unlist(Id object);
  void end_loan(Id object);
  void destroy(Id object);

  uint64_t capacity_, overhead_ = 0, paged_from_ = UINT64_MAX;
  Policy policy_;
  std::optional<Allocator> allocator_;
  Slab<Object> objects_;
  Table<Object, &Object::chain, &Object::hash> table_;
  Slab<Contents> contents_;                         // by chunk
  std::vector<Rule> rules_ = std::vector<Rule>(1);  // by the policy's group
  Spaces spaces_;
  Usage usage_;
  std::string gone_;
};

}  // namespace kvpool
