#include "policy.h"

#include <algorithm>
#include <cmath>

namespace kvpool {

namespace {

// The share of its traffic by which the policy may trail LRU.
constexpr double kTolerance = 0.0095;
// How far back the history reaches, in capacities.
constexpr uint64_t kHistory = 16;
// The history may hold this many chunks, or one for each resident object if that is more.
constexpr size_t kSmallHistory = 1 << 16;
// How many leaves are compared to find a victim, and how many chunks show the model what is waiting.
constexpr Id kComparedLeaves = 64, kSampledChunks = 2048;
// After its use, a chunk does not go early until once or twice this share of the capacity has been saved. Its
// other ranks and batches, or another process, may be about to use it too.
constexpr double kGrace = 1.0 / 64;
// A hand-over that nobody has loaded after this long was for another node.
constexpr float kHandoverSeconds = 60;
// For a client that makes no lookups: a write after this much traffic, in capacities, is a new request's.
constexpr double kRequestTraffic = 0.25;

uint64_t hash_link(const uint8_t* space, const uint8_t* link) {
  return mix(mix(mix(0, load64(space)), load64(space + 4)), load64(link));
}

uint64_t hash_name(const uint8_t* stem) {
  return mix(mix(mix(mix(0, load64(stem)), load64(stem + 8)), load64(stem + 16)), load64(stem + 24));
}

bool is_linked_by(const Chunk& chunk, const uint8_t* space, const uint8_t* link) {
  return chunk.linked && !std::memcmp(chunk.stem + kNamespaceBytes, link, kParentBytes) &&
         !std::memcmp(chunk.stem, space, kNamespaceBytes);
}

bool has_parent(const Chunk& chunk) { return load64(chunk.stem + kNameBytes); }

}  // namespace

uint64_t Chunk::name_hash() const { return hash_name(stem); }
uint64_t Chunk::link_hash() const { return hash_link(stem, stem + kNamespaceBytes); }

Policy::Policy(uint64_t capacity) : capacity_(capacity) { add_group(); }

uint16_t Policy::add_group() {
  if (groups_.size() > UINT16_MAX) throw std::length_error("Too many namespaces have rules.");
  groups_.push_back({false, {}});
  return uint16_t(groups_.size() - 1);
}

void Policy::regroup(const void* space, uint16_t group) {
  for (Id id = groups_[0].chunks.first, next; id; id = next) {
    Chunk& chunk = chunks_[id];
    next = chunk.by_state.next;
    if (std::memcmp(chunk.stem, space, kNamespaceBytes)) continue;
    state_list(chunk).erase(chunks_, id);
    chunk.group = group;
    state_list(chunk).append(chunks_, id);
  }
}

Id Policy::find(const uint8_t* stem) const {
  return by_name_.find(chunks_, hash_name(stem),
                       [&](const Chunk& chunk) { return !std::memcmp(chunk.stem, stem, kNameBytes); });
}

Id Policy::find_after(Id parent, const uint8_t* stem) const {
  Id id = chunks_[parent].by_use.prev;
  return std::memcmp(chunks_[id].stem, stem, kNameBytes) ? kNone : id;
}

void Policy::prefetch(const uint8_t* stem, int step) const {
  if (step == 0) return by_name_.prefetch(hash_name(stem));
  const Chunk& chunk = chunks_[by_name_.first(hash_name(stem))];
  __builtin_prefetch(&chunk);
  __builtin_prefetch(&chunk.by_use);
  __builtin_prefetch(&chunk.group);
}

Id Policy::find_link(const uint8_t* space, const uint8_t* link) const {
  return by_link_.find(chunks_, hash_link(space, link),
                       [&](const Chunk& chunk) { return is_linked_by(chunk, space, link); });
}

Id Policy::parent_of(Id id) {
  Chunk& chunk = chunks_[id];
  const uint8_t* link = chunk.stem + kNameBytes;
  if (!has_parent(chunk)) return kNone;
  if (!is_linked_by(chunks_[chunk.parent], chunk.stem, link)) chunk.parent = find_link(chunk.stem, link);
  return chunk.parent;
}

// Requests

void Policy::begin() {
  began_ = tick_;
  written_ = last_victim_ = kNone;
  walked_ = {};
  // The model's clock moves only here, so all chunks of a call are used at one time.
  uint64_t traffic = traffic_ - std::exchange(clocked_, traffic_);
  if (traffic && model_.advance(in_capacities(traffic))) learn();
}

void Policy::looked_up(Id id) {
  Chunk& chunk = chunks_[id];
  model_.touch(chunk.reuse);
  chunk.awaited = chunk.reuse.looked_up = true;
  // The prefill instance loads it, and then the decode instance.
  if (handing_over_ && !chunk.loads_due) chunk.loads_due = 2;
  add_path(id);
}

void Policy::loaded(Id id) {
  Chunk& chunk = chunks_[id];
  if (chunk.awaited) {
    count_reuse(chunk);
    if (chunk.loads_due) --chunk.loads_due;
  }
  add_path(id);
}

Id Policy::to_write(const uint8_t* stem, uint16_t group, Id tenant) {
  if (tenant >= tenants_.size()) tenants_.resize(tenant + 1);
  Id id = find(stem);
  if (!id) id = add(stem);
  Chunk& chunk = chunks_[id];
  chunk.declined = is_still_declined(chunk);
  bool is_new = !chunk.tick, is_reuse = !chunk.fresh && !chunk.declined && (chunk.missed || !chunk.resident);
  bool enters = !chunk.resident;
  if (enters && !is_new) leave(id);
  if (is_reuse) {
    count_saved(chunk.weight);
    count_reuse(chunk);
  }
  if (enters) {
    chunk.left_lru = false;
    chunk.group = group;
    chunk.tenant = tenant;
    set_resident(id, true);
    enter(id);
  }
  chunk.missed = false;
  if (handing_over_) chunk.loads_due = 1;
  add_path(id);
  return written_ = id;
}

// Adds a chunk to the path after those of its ancestors that are not on it yet.
void Policy::add_path(Id id) {
  size_t start = path_.size();
  for (; id && !chunks_[id].on_path; id = parent_of(id)) {
    chunks_[id].on_path = true;
    path_.push_back(id);
  }
  std::reverse(path_.begin() + start, path_.end());
}

void Policy::refresh() {
  // A conversation's new chunks will be reused at its pace. A new branch has yet to show that it is reused.
  for (Id id : path_) {
    Chunk& chunk = chunks_[id];
    if (chunk.reuse.gap) continue;
    const ReuseRecord& parent = chunks_[parent_of(id)].reuse;
    chunk.reuse.gap = parent.gap;
    if (!chunk.branches) chunk.reuse.reuses = parent.reuses;
  }
  for (; !path_.empty(); path_.pop_back()) {
    Id id = path_.back();
    chunks_[id].on_path = false;
    if (chunks_[id].resident) {
      leave(id);
      enter(id);
    }
  }
  trim_lru();
}

void Policy::spare(Id id) {
  add_path(id);
  refresh();
}

void Policy::grow(Id id, uint64_t bytes) {
  Chunk& chunk = chunks_[id];
  chunk.declined = false;
  if (bytes <= chunk.weight) return;
  if (lru_holds(chunk)) lru_used_ += bytes - chunk.weight;
  count_traffic(bytes - chunk.weight);
  count_saved(bytes - chunk.weight);
  chunk.weight = bytes;
  trim_lru();
}

void Policy::relink(Id id, const uint8_t* stem) {
  count_child(id, -1);
  std::memcpy(chunks_[id].stem, stem, kStemBytes);
  count_child(id, 1);
}

// Counting

void Policy::count_reuse(Chunk& chunk) {
  model_.count_reuse(chunk.reuse, in_capacities(chunk.weight));
  credit_ += double(chunk.weight) * (int(chunk.resident) - int(!chunk.left_lru));
  count_traffic(chunk.weight);
  chunk.left_lru = chunk.awaited = chunk.missed = false;
}

void Policy::count_traffic(uint64_t bytes) {
  traffic_ += bytes;
  // Cap the credit, so that old gains over LRU cannot cover a long run of losses.
  credit_ = std::min(credit_ + kTolerance * bytes, 2.0 * capacity_);
}

void Policy::count_saved(uint64_t bytes) {
  if ((saved_ += bytes) < kGrace * capacity_) return;
  saved_ = 0;
  grace_tick_ = std::exchange(step_tick_, began_);
}

// Shows the model one chunk from each of some equal stretches of ids, and lets it learn.
void Policy::learn() {
  uint64_t stride = chunks_.end() / kSampledChunks + 1;
  for (uint64_t start = 0; start < chunks_.end(); start += stride) {
    uint64_t id = start + mix(traffic_, start) % stride;
    if (id < chunks_.end() && chunks_[id].known) {
      model_.count_waiting(chunks_[id].reuse, in_capacities(chunks_[id].weight) * stride);
    }
  }
  model_.learn();
}

// The history

Id Policy::add(const uint8_t* stem) {
  Id id = chunks_.add();
  Chunk& chunk = chunks_[id];
  std::memcpy(chunk.stem, stem, kStemBytes);
  chunk.known = true;
  chunk.reuse = model_.new_record();
  if (Id parent = parent_of(id)) {
    chunk.branches = chunks_[parent].continued;
    chunks_[parent].continued = true;
  }
  by_name_.insert(chunks_, id);
  if (find_link(stem, stem + kNamespaceBytes)) return id;
  by_link_.insert(chunks_, id);
  chunk.linked = true;
  if (auto orphans = orphans_.extract(chunk.link_hash())) chunk.children = orphans.mapped();
  return id;
}

Policy::StateList& Policy::state_list(const Chunk& chunk) {
  return chunk.resident ? groups_[chunk.group].chunks : evicted_;
}

// Makes a resident chunk the most recent.
void Policy::enter(Id id) {
  Chunk& chunk = chunks_[id];
  chunk.tick = ++tick_;
  chunk.seconds = seconds_;
  model_.touch(chunk.reuse);
  by_use_.append(chunks_, id);
  state_list(chunk).append(chunks_, id);
  tenants_[chunk.tenant].append(chunks_, id);
  lru_used_ += chunk.weight;
  if (!lru_oldest_) lru_oldest_ = id;
}

// Takes a chunk out of every list that is in order of use.
void Policy::leave(Id id) {
  Chunk& chunk = chunks_[id];
  if (chunk.resident) {
    tenants_[chunk.tenant].erase(chunks_, id);
  } else {
    --evicted_count_;
    evicted_bytes_ -= chunk.weight;
    if (!chunk.left_lru) at_risk_ -= chunk.weight;
  }
  if (lru_holds(chunk)) lru_used_ -= chunk.weight;
  if (lru_oldest_ == id) lru_oldest_ = chunk.by_use.next;
  by_use_.erase(chunks_, id);
  state_list(chunk).erase(chunks_, id);
}

void Policy::set_resident(Id id, bool resident) {
  Chunk& chunk = chunks_[id];
  if (chunk.is_leaf()) leaves_.erase(chunks_, id);
  chunk.resident = resident;
  if (chunk.is_leaf()) leaves_.insert(chunks_, kNone, id);
  count_child(id, resident ? 1 : -1);
}

// Adds a chunk to its parent's resident children, or with a `sign` of -1 takes it away.
void Policy::count_child(Id id, int sign) {
  if (Id parent = parent_of(id)) {
    if (chunks_[parent].is_leaf()) leaves_.erase(chunks_, parent);
    chunks_[parent].children += sign;
    if (chunks_[parent].is_leaf()) leaves_.insert(chunks_, kNone, parent);
  } else if (has_parent(chunks_[id])) {
    uint64_t link = hash_link(chunks_[id].stem, chunks_[id].stem + kNameBytes);
    if (!(orphans_[link] += sign)) orphans_.erase(link);
  }
}

void Policy::trim_lru() {
  for (; lru_used_ > capacity_; lru_oldest_ = chunks_[lru_oldest_].by_use.next) {
    Chunk& chunk = chunks_[lru_oldest_];
    lru_used_ -= chunk.weight;
    if (!chunk.resident && !chunk.left_lru) at_risk_ -= chunk.weight;
    chunk.left_lru = true;
  }
}

void Policy::emptied(Id id) {
  Chunk& chunk = chunks_[id];
  state_list(chunk).erase(chunks_, id);
  tenants_[chunk.tenant].erase(chunks_, id);
  chunk.tenant = kNone;
  chunk.loads_due = 0;
  set_resident(id, false);
  evicted_.append(chunks_, id);
  ++evicted_count_;
  evicted_bytes_ += chunk.weight;
  if (!chunk.left_lru) at_risk_ += chunk.weight;
}

void Policy::forget(Id id) {
  leave(id);
  if (chunks_[id].children) orphans_[chunks_[id].link_hash()] = chunks_[id].children;
  by_name_.erase(chunks_, id);
  by_link_.erase(chunks_, id);
  chunks_.drop(id);
}

void Policy::trim_history(size_t objects) {
  size_t most = std::max(kSmallHistory, objects);
  while (evicted_count_ > most || evicted_bytes_ / kHistory > capacity_) forget(evicted_.first);
}

// Admission

bool Policy::is_still_declined(const Chunk& chunk) const {
  return chunk.declined && !chunk.missed && model_.idle(chunk.reuse) < kRequestTraffic;
}

bool Policy::follows_declined(Id id) {
  return !handing_over_ && (chunks_[id].declined || is_still_declined(chunks_[parent_of(id)]));
}

bool Policy::prefers(Id victim, Id id, uint64_t rest) {
  const Chunk& chunk = chunks_[id];
  return !handing_over_ && !chunk.fresh && has_parent(chunk) && can_risk(rest) &&
         model_.density(chunks_[victim].reuse) > model_.density(chunk.reuse);
}

void Policy::decline(Id id) {
  // Its objects are not counted, so one that was never stored is taken to be as large as its parent.
  if (!chunks_[id].weight) grow(id, chunks_[parent_of(id)].weight);
  chunks_[id].declined = true;
  chunks_[id].fresh = false;
}

// Victims

// Whether a chunk may be evicted before older ones.
bool Policy::may_go_early(Id id, Scope scope) const {
  const Chunk& chunk = chunks_[id];
  bool is_in_scope = scope.tenant                      ? chunk.tenant == scope.tenant
                     : scope.group != Scope::kAnyGroup ? chunk.group == scope.group
                                                       : !groups_[chunk.group].pinned;
  if (!chunk.is_leaf() || !is_in_scope || is_current(id)) return false;
  if (chunk.left_lru) return true;
  // A chunk without a parent may be one of the pool's records, which are seldom read and must stay.
  bool is_due = chunk.loads_due && idle_seconds(id) < kHandoverSeconds;
  return has_parent(chunk) && !is_due && chunk.tick <= grace_tick_ && can_risk(chunk.weight);
}

// Whether a chunk comes later in the prompt that is being written: another thread or rank got there first.
bool Policy::continues_write(Id id) {
  Id at = id;
  for (uint64_t tick = 0; at != walked_.first && !is_current(at) && chunks_[at].tick > tick; at = parent_of(at)) {
    tick = chunks_[at].tick;
  }
  bool continues = at && (at == walked_.first ? walked_.second : at == written_);
  walked_ = {continues ? id : parent_of(id), continues};
  return continues;
}

Id Policy::victim(Scope scope, const Filter& is_idle) {
  Id best = oldest(scope);
  if (!best) return kNone;
  auto rank_of = [&](Id id) { return Rank(model_.density(chunks_[id].reuse), chunks_[id].tick); };
  auto can_go = [&](Id id) { return may_go_early(id, scope) && is_idle(id); };
  // A prompt is evicted chunk after chunk, so one search serves for many.
  Id next = chunks_[last_victim_].resident ? last_victim_ : parent_of(last_victim_);
  if (next && (next == best || can_go(next)) && rank_of(next) < runner_up_) return last_victim_ = next;

  // The leaves take turns, and a new one comes first.
  Rank least = rank_of(best);
  runner_up_ = {INFINITY, 0};
  for (Id id = kNone, last = leaves_.last, left = kComparedLeaves; left && id != last; --left) {
    leaves_.erase(chunks_, id = leaves_.first);
    leaves_.append(chunks_, id);
    Rank rank = rank_of(id);
    if (id == best || rank > runner_up_ || !can_go(id)) continue;
    if (rank > least) {
      runner_up_ = rank;
    } else if (!continues_write(id)) {
      runner_up_ = std::exchange(least, rank);
      best = id;
    }
  }
  return last_victim_ = best;
}

Id Policy::oldest(Scope scope) const {
  Id id = scope.tenant ? tenants_[scope.tenant].first : kNone;
  if (!scope.tenant && scope.group != Scope::kAnyGroup) id = groups_[scope.group].chunks.first;
  if (!scope.tenant && scope.group == Scope::kAnyGroup) {
    for (const Group& group : groups_) {
      Id first = group.pinned ? kNone : group.chunks.first;
      if (first && (!id || chunks_[first].tick < chunks_[id].tick)) id = first;
    }
  }
  return is_current(id) ? kNone : id;
}

std::vector<Id> Policy::used_since(uint64_t tick, size_t most) const {
  std::vector<Id> ends, used;
  for (const Group& group : groups_) ends.push_back(group.chunks.last);
  auto earlier = [&](Id a, Id b) { return chunks_[a].tick < chunks_[b].tick; };
  while (used.size() < most) {
    Id& id = *std::max_element(ends.begin(), ends.end(), earlier);
    if (chunks_[id].tick <= tick) break;
    used.push_back(id);
    id = chunks_[id].by_state.prev;
  }
  return used;
}

void Policy::check() const {
  uint64_t tick = 0, lru_used = 0, at_risk = 0, evicted = 0, listed = 0, leaves = 0, children = 0;
  for (Id id = by_use_.first; id; id = chunks_[id].by_use.next, ++listed) {
    const Chunk& chunk = chunks_[id];
    require(chunk.tick > tick && !chunk.on_path, "the history is out of order");
    require(find(chunk.stem) == id, "a chunk cannot be found");
    tick = chunk.tick;
    evicted += !chunk.resident;
    leaves += chunk.is_leaf();
    children += uint64_t(chunk.resident && has_parent(chunk)) - chunk.children;
    if (!chunk.resident && !chunk.left_lru) at_risk += chunk.weight;
    if (lru_holds(chunk)) lru_used += chunk.weight;
  }
  for (Id id = leaves_.first; id; id = chunks_[id].by_leaf.next) leaves -= chunks_[id].is_leaf() ? 1 : 2;
  for (auto [link, count] : orphans_) children -= count;
  require(listed == chunks_.size() && evicted == evicted_count_, "chunks are miscounted");
  require(!leaves && !children, "leaves or children are miscounted");
  require(at_risk == at_risk_, "the bytes at risk are miscounted");
  require(lru_used == lru_used_ && lru_used <= capacity_, "LRU is miscounted");
}

}  // namespace kvpool
