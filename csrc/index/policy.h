// Which chunk to evict, and which not to admit. docs/developers/eviction.md explains the policy; in short:
//
// * Only a leaf is evicted: a chunk without a resident child. So tails go before heads.
// * The victim is the leaf of least hit density, which a `ReuseModel` learns from the traffic. A chunk that
//   comes back with less density than the victim's may be declined instead.
// * Evicting or declining a chunk that LRU would keep risks one miss. It is allowed only while the hits won over
//   LRU, plus a small share of the traffic, cover every such risk. That bounds how far the hit rate can trail LRU's.
#pragma once

#include <algorithm>
#include <functional>
#include <unordered_map>

#include "containers.h"
#include "reuse.h"

namespace kvpool {

// The start of a key: namespace 12, chunk 20, parent 8.
constexpr size_t kNamespaceBytes = 12, kNameBytes = 32, kParentBytes = 8, kStemBytes = 40;

struct Chunk {
  uint8_t stem[kStemBytes] = {};
  uint64_t tick = 0;    // when it was last used; 0 until it enters the history
  uint64_t weight = 0;  // its bytes, remembered after eviction
  ReuseRecord reuse;
  Link by_use;        // among all known chunks
  Link by_state;      // among the resident chunks of its group, or among the evicted
  Link by_tenant;     // among the resident chunks of its tenant
  Link by_leaf;       // among the leaves
  Id tenant = kNone;  // while it is resident
  Id name_chain = kNone, link_chain = kNone;
  Id parent = kNone;      // a guess, checked at each use
  uint32_t children = 0;  // those that are resident
  float seconds = 0;      // when it was last used, for expiry
  uint16_t group = 0;
  uint8_t loads_due : 2;  // of a hand-over
  bool known : 1, resident : 1;
  bool linked : 1;    // its children can find it: no other chunk's id starts as its own does
  bool fresh : 1;     // it has never been stored or declined
  bool awaited : 1;   // the next load is a new request's
  bool missed : 1;    // a lookup has missed it, so the next write is a new request's
  bool declined : 1;  // for the request that wrote it last
  bool left_lru : 1;  // LRU would have evicted it since its last reuse
  bool continued : 1, branches : 1;  // it has had a child; it is not its parent's first
  bool on_path : 1;

  Chunk()
      : loads_due(0), known(0), resident(0), linked(0), fresh(1), awaited(1), missed(0), declined(0), left_lru(0),
        continued(0), branches(0), on_path(0) {}
  bool is_leaf() const { return resident && !children; }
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
  using Filter = std::function<bool(Id)>;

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

  // A request is `begin`, then any of the next four for each of its chunks, then `refresh`.
  void begin();
  void looked_up(Id id);
  void missed(Id id) { chunks_[id].missed = true; }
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
  void relink(Id id, const uint8_t* stem);
  // The chunk has no objects left, or got none. It stays in the history, linking its descendants to its head.
  void emptied(Id id);
  void forget(Id id);
  // Bounds the history, given how many objects are resident.
  void trim_history(size_t objects);

  // While this is set, a chunk that is looked up or written is not declined, and goes no sooner than under LRU
  // until it has been loaded.
  void set_handing_over(bool on) { handing_over_ = on; }
  // Whether the chunk or its parent was declined earlier in the same request, which leaves it of no use.
  bool follows_declined(Id id);
  // Whether to decline a chunk, and with it the `rest` bytes of its prompt, rather than evict the victim.
  bool prefers(Id victim, Id id, uint64_t rest);
  void decline(Id id);

  // The next chunk to evict. Never a current one, and if it is not the oldest, one that `is_idle`.
  Id victim(Scope scope, const Filter& is_idle);
  // The least recently used chunk, unless it is a current one.
  Id oldest(Scope scope) const;
  // Up to `most` resident chunks that were used after `tick`, the latest first, and so heads before tails.
  std::vector<Id> used_since(uint64_t tick, size_t most) const;
  uint64_t tick() const { return tick_; }
  void set_time(float seconds) { seconds_ = seconds; }
  // How long ago a chunk was last used.
  float idle_seconds(Id id) const { return seconds_ - chunks_[id].seconds; }
  // A tenant's most recently used chunk, or kNone if it has no resident one.
  Id latest_of(Id tenant) const { return tenants_[tenant].last; }

  size_t history() const { return evicted_count_; }
  size_t bytes() const { return chunks_.bytes() + by_name_.bytes() + by_link_.bytes(); }
  void check() const;

 private:
  using StateList = List<Chunk, &Chunk::by_state>;
  using Rank = std::pair<float, uint64_t>;  // density and tick. The least goes first.
  struct Group {
    bool pinned;
    StateList chunks;
  };

  Id find_link(const uint8_t* space, const uint8_t* link) const;
  void add_path(Id id);
  void count_reuse(Chunk& chunk);
  void count_traffic(uint64_t bytes);
  void count_saved(uint64_t bytes);
  double in_capacities(uint64_t bytes) const { return double(bytes) / std::max<uint64_t>(capacity_, 1); }
  void learn();
  Id add(const uint8_t* stem);
  void enter(Id id);
  void leave(Id id);
  void set_resident(Id id, bool resident);
  void count_child(Id id, int sign);
  StateList& state_list(const Chunk& chunk);
  bool lru_holds(const Chunk& chunk) const { return lru_oldest_ && chunks_[lru_oldest_].tick <= chunk.tick; }
  void trim_lru();
  bool is_still_declined(const Chunk& chunk) const;
  bool can_risk(uint64_t bytes) const { return double(at_risk_ + bytes) <= credit_; }
  bool may_go_early(Id id, Scope scope) const;
  bool continues_write(Id id);

  uint64_t capacity_;
  Slab<Chunk> chunks_;
  Table<Chunk, &Chunk::name_chain, &Chunk::name_hash> by_name_;
  Table<Chunk, &Chunk::link_chain, &Chunk::link_hash> by_link_;
  List<Chunk, &Chunk::by_use> by_use_;
  List<Chunk, &Chunk::by_leaf> leaves_;               // in the order in which they will be considered
  std::unordered_map<uint64_t, uint32_t> orphans_;  // resident children, by the link to a parent that is not known
  std::vector<Group> groups_;
  std::vector<List<Chunk, &Chunk::by_tenant>> tenants_;
  StateList evicted_;
  size_t evicted_count_ = 0;
  uint64_t evicted_bytes_ = 0;
  ReuseModel model_;

  std::vector<Id> path_;        // the chunks of the request under way, parents first
  Id written_ = kNone;          // the last chunk that it writes
  std::pair<Id, bool> walked_;  // where `continues_write` can stop, and its answer from there
  Id last_victim_ = kNone;      // of the request under way
  Rank runner_up_;              // of the search that found it
  uint64_t tick_ = 0, began_ = 0;
  float seconds_ = 0;
  bool handing_over_ = false;

  uint64_t traffic_ = 0, clocked_ = 0;  // bytes loaded or saved, and how many of them the model has been told of
  uint64_t saved_ = 0;                  // bytes saved since `step_tick_`
  uint64_t step_tick_ = 0, grace_tick_ = 0;

  Id lru_oldest_ = kNone;  // LRU holds the recent end of the history, so a cursor is all its state
  uint64_t lru_used_ = 0;
  double credit_ = 0;     // bytes of hits that may yet be lost to LRU
  uint64_t at_risk_ = 0;  // bytes that LRU holds and we do not
};

}  // namespace kvpool
