// Which chunk to evict. docs/eviction.md explains the policy; in short:
//
// * Using a chunk makes it and then its ancestors the most recent, and no ancestor has a lower level of
//   reuse than its descendant. Every order of eviction below therefore takes tails before heads.
// * An order evicts the chunk of greatest age, where each level's age is divided by a weight. Several
//   orders, the rivals, run as shadow caches on one history. The first is plain LRU, and the one with most
//   recent hits decides.
// * Evicting a chunk that LRU would keep risks one miss. It is allowed only while the hits won over LRU, plus
//   a small share of the traffic, cover every such risk. That bounds how far the hit rate can trail LRU's.
#pragma once

#include <array>

#include "containers.h"

namespace kvpool {

// The start of a key: namespace 12, chunk 20, parent 8.
constexpr size_t kNamespaceBytes = 12, kNameBytes = 32, kParentBytes = 8, kStemBytes = 40;

struct Chunk {
  uint8_t stem[kStemBytes] = {};
  uint64_t tick = 0;    // when it was last used; 0 until it enters the history
  uint64_t weight = 0;  // its bytes, remembered after eviction
  Link by_level;        // among all known chunks of its level
  Link by_state;        // among the resident chunks of its group and level, or among the evicted
  Link by_tenant;       // among the resident chunks of its tenant and level
  Id tenant = kNone;    // while it is resident
  Id name_chain = kNone, link_chain = kNone;
  Id parent = kNone;  // a guess, checked at each use
  float seconds = 0;  // when it was last used, for expiry
  uint16_t group = 0;
  uint8_t level = 0;
  uint8_t missed = 0;  // a bit for each rival that has dropped it since its last reuse
  bool known : 1, resident : 1;
  bool fresh : 1;    // it has never been stored
  bool awaited : 1;  // the next load is a new request's
  bool on_path : 1;

  Chunk() : known(false), resident(false), fresh(true), awaited(true), on_path(false) {}
  uint64_t name_hash() const;
  uint64_t link_hash() const;
};

// The chunks among which to find a victim: those of one group, of one tenant, or else of any unpinned group.
struct Scope {
  static constexpr int kAnyGroup = -1;

  int group = kAnyGroup;
  Id tenant = kNone;

  static Scope of_tenant(Id tenant) { return {kAnyGroup, tenant}; }
};

class Policy {
 public:
  static constexpr int kLevels = 4, kRivals = 8;

  explicit Policy(uint64_t capacity);

  // A group is a set of chunks that can be evicted on its own. Group 0 exists from the start.
  uint16_t add_group();
  void set_pinned(uint16_t group, bool pinned) { groups_[group].pinned = pinned; }
  // Moves a namespace's resident chunks from group 0 into an empty group.
  void regroup(const void* space, uint16_t group);
  const Chunk& operator[](Id id) const { return chunks_[id]; }
  Id end() const { return chunks_.end(); }

  Id find(const uint8_t* stem) const;
  // Guesses without hashing, and may fail: a prompt's chunks lie side by side in the history.
  Id find_after(Id parent, const uint8_t* stem) const;
  Id parent_of(Id id);
  // Starts to load what `find` will read: step 0 well ahead, and step 1 shortly before.
  void prefetch(const uint8_t* stem, int step) const;

  // A request is `begin`, then any of the next three for each of its chunks, then `refresh`.
  void begin();
  void looked_up(Id id);
  void loaded(Id id);
  Id to_write(const uint8_t* stem, uint16_t group, Id tenant);
  void refresh();
  // The chunk is busy, so it counts as used now, with its ancestors.
  void spare(Id id);
  // Whether the chunk belongs to the request under way, or was spared during it.
  bool is_current(Id id) const { return chunks_[id].tick > began_; }

  // A chunk that was passed to `to_write` now has, or is about to have, this many bytes.
  void grow(Id id, uint64_t bytes);
  void stored(Id id) { chunks_[id].fresh = false; }
  void relink(Id id, const uint8_t* stem) { std::memcpy(chunks_[id].stem, stem, kStemBytes); }
  // The chunk has no objects left, or got none. It stays in the history, linking its descendants to its head.
  void emptied(Id id);
  void forget(Id id);
  // Bounds the history, given how many objects are resident.
  void trim_history(size_t objects);

  // The next chunk to evict. Never a current one.
  Id victim(Scope scope);
  Id oldest(uint16_t group) const;
  // Up to `most` resident chunks that were used after `tick`, the latest first, and so heads before tails.
  std::vector<Id> used_since(uint64_t tick, size_t most) const;
  uint64_t tick() const { return tick_; }
  void set_time(float seconds) { seconds_ = seconds; }
  // How long ago a chunk was last used.
  float idle_seconds(Id id) const { return seconds_ - chunks_[id].seconds; }
  // A tenant's most recently used chunk, or kNone if it has no resident one.
  Id latest_of(Id tenant) const;

  size_t history() const { return evicted_count_; }
  size_t bytes() const { return chunks_.bytes() + by_name_.bytes() + by_link_.bytes(); }
  void check() const;

 private:
  using StateList = List<Chunk, &Chunk::by_state>;
  using TenantLists = std::array<List<Chunk, &Chunk::by_tenant>, kLevels>;
  using Fronts = std::array<Id, kLevels>;
  struct Group {
    bool pinned;
    std::array<StateList, kLevels> levels;
  };
  // A rival holds the recent end of each level's history, so a cursor per level is all its state.
  struct Rival {
    std::array<double, kLevels> weights;
    Fronts oldest = {};
    uint64_t used = 0;
    double hits = 0;
  };

  Id find_link(const uint8_t* space, const uint8_t* link) const;
  void add_path(Id id);
  void count_reuse(Chunk& chunk);
  void count_traffic(uint64_t bytes);
  void enter(Id id);
  void leave(Id id);
  StateList& state_list(const Chunk& chunk);
  bool holds(const Rival& rival, const Chunk& chunk) const;
  double staleness(const Rival& rival, Id id) const;
  Id stalest(const Rival& rival, Scope scope) const;
  void trim_rivals();
  bool continues_write(Id id);

  uint64_t capacity_;
  Slab<Chunk> chunks_;
  Table<Chunk, &Chunk::name_chain, &Chunk::name_hash> by_name_;
  Table<Chunk, &Chunk::link_chain, &Chunk::link_hash> by_link_;
  std::array<List<Chunk, &Chunk::by_level>, kLevels> levels_;
  std::vector<Group> groups_;
  std::vector<TenantLists> tenants_;
  StateList evicted_;
  size_t evicted_count_ = 0;
  uint64_t evicted_bytes_ = 0;
  std::array<Rival, kRivals> rivals_;
  std::vector<Id> path_;  // the chunks of the request under way, parents first
  Id written_ = kNone;    // the last chunk that it writes
  std::pair<Id, bool> walked_;  // where `continues_write` can stop, and its answer from there
  uint64_t tick_ = 0, began_ = 0;
  float seconds_ = 0;
  uint64_t traffic_ = 0, since_decay_ = 0;
  double credit_ = 0;     // bytes of hits that may yet be lost to LRU
  uint64_t at_risk_ = 0;  // bytes that LRU holds and we do not
};

}  // namespace kvpool
