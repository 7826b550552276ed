// The objects of a store: where they lie, who has leased them, and which go when room is needed.
// Not thread-safe. Keys are those of kvpool/keys.py, joined in one buffer.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "ages.h"
#include "allocator.h"
#include "policy.h"
#include "tenants.h"

namespace kvpool {

constexpr size_t kKeyBytes = 48;
constexpr int64_t kMissing = -1, kPresent = -2, kDeclined = -3;

// The objects of a lease. Until it is committed or released, their bytes are neither moved nor reused.
using Ticket = std::vector<Id>;

struct Loan {
  std::vector<int64_t> offsets;  // per key; or kMissing, kPresent or kDeclined
  Ticket ticket;
};

struct Usage {
  uint64_t used = 0;      // bytes of committed objects, with those removed but still leased
  uint64_t reserved = 0;  // bytes being written
  uint64_t leased = 0;    // the part of `used` that is being read
  uint64_t objects = 0, leases = 0;
  uint64_t evicted = 0, expired = 0, refused = 0, declined = 0, moved = 0;  // objects so far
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

  // Sets or replaces a namespace's rule. Here and below, a quota or a time of 0 is none.
  void set_rule(std::string_view space, uint64_t quota, double expiry, bool pinned);
  void set_expiry(double seconds) { rules_[0].expiry = seconds; }
  // Sets the quota of each tenant that has a salt, and those of some by name.
  void set_tenant_quotas(uint64_t each, Tenants::Quotas named) { tenants_.set_quotas(each, std::move(named)); }
  // A tenant's share is protected until it has used nothing for this long.
  void set_tenant_idle(double seconds) { tenant_idle_ = seconds; }
  // Evicts up to `chunks` chunks of those who are over a quota that was lowered. Returns whether it stopped early.
  bool enforce_quotas(uint64_t chunks);

  // A chunk that was first written longer ago is not found, and `expire` drops it. The pool's records stay.
  void set_max_age(double seconds) { max_age_ = seconds; }
  // Per key, when its chunk was first written, in seconds since 1970; 0 if there is no such object.
  std::vector<double> written_at(Keys keys);
  // Makes the chunks of these objects, reserved or committed, as old as this. It makes none younger.
  void set_written_at(Keys keys, const double* times, size_t count);

  // Per key, 1 if it can be acquired. The policy sees a lookup, but not a peek.
  std::string peek(Keys keys);
  std::string lookup(Keys keys);
  // A prompt evicts its own earlier chunks only as a last resort, and only if another tier `has_copies`.
  // With `may_decline`, a prompt that was saved before gets no room that others would use better.
  Loan reserve(Keys keys, bool has_copies, bool may_decline = false);
  // See `Policy::set_handing_over`.
  void set_handing_over(bool on) { policy_.set_handing_over(on); }
  // `is_use` is false for a read that the policy should not see.
  Loan acquire(Keys keys, bool is_use);
  // Publishes a reservation, and returns the keys that were not removed meanwhile.
  std::string commit(const Ticket& ticket);
  void release(const Ticket& ticket);
  // Lets others write the keys of a stalled reservation. Its memory stays leased.
  void disown(const Ticket& ticket);

  void remove(Keys keys);
  // Drops chunks and their history, and returns how many objects went. `whose` is a namespace, a tenant, or
  // empty for all but the pool's own records.
  uint64_t clear(std::string_view whose);
  // Does a part of that, of about `work` chunks and objects. `next` starts at 1, and is kNone after the last.
  uint64_t clear_some(std::string_view whose, Id& next, uint64_t work);
  // The keys of the committed objects in such a part.
  std::string keys_some(std::string_view whose, Id& next, uint64_t work) const;
  // Zeroes about `work` bytes of the memory that no object has, from the offset `next`. Returns the offset to go
  // on from, or 0 at the end. Memory that only a lease keeps is zeroed when that ends.
  uint64_t wipe_some(uint64_t next, uint64_t work);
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
  const Tenants& tenants() const { return tenants_; }
  // The bytes evicted so far, by the time since their last use and since their first writing.
  const AgeHistogram& evicted_idle() const { return evicted_idle_; }
  const AgeHistogram& evicted_age() const { return evicted_age_; }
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
    uint32_t loans : 30, committed : 1;
    uint32_t to_wipe : 1;  // a wipe passed it while it had no valid bytes

    Object() : loans(0), committed(0), to_wipe(0) {}
    uint64_t hash() const { return mix(mix(0, chunk), load64(part)); }
  };
  struct Contents {
    List<Object, &Object::siblings> objects;
    uint64_t bytes = 0;
    double written_at = 0;
  };
  struct Rule {
    std::string space;
    uint64_t quota = 0;
    double expiry = 0;
    bool pinned = false;
  };

  void prefetch(Keys keys, size_t index) const;
  template <class Visit, class Miss = void (*)(Id)>
  void for_each(Keys keys, Visit visit, Miss miss = [](Id) {});
  void read_clock();
  bool is_too_old(Id chunk) const;
  bool can_serve(Id object) const { return objects_[object].committed && !is_too_old(objects_[object].chunk); }
  Id find(Id chunk, const uint8_t* part) const;
  std::string key_of(Id object) const;
  void add_keys(Id chunk, std::string& keys) const;
  uint64_t cost(const uint8_t* part) const;
  uint32_t alignment(const uint8_t* part) const;
  int64_t offset(Id object) const;
  uint16_t group_of(std::string_view space) const;
  uint64_t bytes_of(std::string_view space) const;
  void check_ticket(const Ticket& ticket) const;

  bool declines(Id chunk, uint64_t size, uint64_t rest);
  Id create(Id chunk, const uint8_t* part, bool has_copies);
  bool make_room(Id object, const uint8_t* part, Id chunk, bool has_copies);
  Id idle_victim(Scope scope, uint16_t writer_group);
  bool evict_chunk(Id chunk);
  Id fair_victim(Id writer);
  bool evict_ancestor(Id chunk);
  bool is_busy(Id chunk) const;
  uint64_t drop_chunk(Id chunk);
  void drop_old_chunks();
  void note_emptied(Id chunk);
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
  Tenants tenants_;
  double tenant_idle_ = 3600, max_age_ = 0;
  double now_ = 0;       // seconds since 1970, as of the call under way
  Id next_to_age_ = 1;  // where the search for old chunks goes on
  AgeHistogram evicted_idle_, evicted_age_;
  Usage usage_;
  std::string gone_;
};

}  // namespace kvpool
