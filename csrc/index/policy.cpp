#include "policy.h"

#include <algorithm>

namespace kvpool {

namespace {

// The share of its traffic by which the policy may trail LRU.
constexpr double kTolerance = 0.0095;
// A new pool gets the tolerance of its first thousand chunks in advance, or it could favour nothing at first.
constexpr double kOpeningChunks = 1000;
// How far back the history and the rivals' scores reach, in capacities.
constexpr uint64_t kMemory = 16;
// The history may hold this many chunks, or one for each resident object if that is more.
constexpr size_t kSmallHistory = 1 << 16;

// The rivals' weights by level: LRU; then 1 plus the level; then that times 32 or 4 from each level on.
// Of rivals with equal hits the last leads, so before there is evidence, reuse is favoured.
constexpr std::array<double, Policy::kLevels> kWeights[Policy::kRivals] = {
    {1, 1, 1, 1},  {1, 2, 3, 4},    {1, 2, 3, 128},   {1, 2, 96, 128}, {1, 64, 96, 128},
    {1, 2, 3, 16}, {1, 2, 12, 16}, {1, 8, 12, 16}};

uint64_t hash_link(const uint8_t* space, const uint8_t* link) {
  return mix(mix(mix(0, load64(space)), load64(space + 4)), load64(link));
}

uint64_t hash_name(const uint8_t* stem) {
  return mix(mix(mix(mix(0, load64(stem)), load64(stem + 8)), load64(stem + 16)), load64(stem + 24));
}

bool is_linked_by(const Chunk& chunk, const uint8_t* space, const uint8_t* link) {
  return chunk.known && !std::memcmp(chunk.stem + kNamespaceBytes, link, kParentBytes) &&
         !std::memcmp(chunk.stem, space, kNamespaceBytes);
}

}  // namespace

uint64_t Chunk::name_hash() const { return hash_name(stem); }
uint64_t Chunk::link_hash() const { return hash_link(stem, stem + kNamespaceBytes); }

Policy::Policy(uint64_t capacity) : capacity_(capacity) {
  add_group();
  for (int rival = 0; rival < kRivals; ++rival) rivals_[rival].weights = kWeights[rival];
}

uint16_t Policy::add_group() {
  if (groups_.size() > UINT16_MAX) throw std::length_error("Too many namespaces have rules.");
  groups_.push_back({false, {}});
  return uint16_t(groups_.size() - 1);
}

void Policy::regroup(const void* space, uint16_t group) {
  for (int level = 0; level < kLevels; ++level) {
    for (Id id = groups_[0].levels[level].first, next; id; id = next) {
      Chunk& chunk = chunks_[id];
      next = chunk.by_state.next;
      if (std::memcmp(chunk.stem, space, kNamespaceBytes)) continue;
      state_list(chunk).erase(chunks_, id);
      chunk.group = group;
      state_list(chunk).append(chunks_, id);
    }
  }
}

Id Policy::find(const uint8_t* stem) const {
  return by_name_.find(chunks_, hash_name(stem),
                       [&](const Chunk& chunk) { return !std::memcmp(chunk.stem, stem, kNameBytes); });
}

Id Policy::find_after(Id parent, const uint8_t* stem) const {
  Id id = chunks_[parent].by_level.prev;
  return std::memcmp(chunks_[id].stem, stem, kNameBytes) ? kNone : id;
}

void Policy::prefetch(const uint8_t* stem, int step) const {
  if (step == 0) return by_name_.prefetch(hash_name(stem));
  const Chunk& chunk = chunks_[by_name_.first(hash_name(stem))];
  __builtin_prefetch(&chunk);
  __builtin_prefetch(&chunk.level);
}

Id Policy::find_link(const uint8_t* space, const uint8_t* link) const {
  return by_link_.find(chunks_, hash_link(space, link),
                       [&](const Chunk& chunk) { return is_linked_by(chunk, space, link); });
}

Id Policy::parent_of(Id id) {
  Chunk& chunk = chunks_[id];
  const uint8_t* link = chunk.stem + kNameBytes;
  if (!load64(link)) return kNone;
  if (!is_linked_by(chunks_[chunk.parent], chunk.stem, link)) chunk.parent = find_link(chunk.stem, link);
  return chunk.parent;
}

// Requests

void Policy::begin() {
  began_ = tick_;
  written_ = kNone;
  walked_ = {};
}

void Policy::looked_up(Id id) {
  chunks_[id].awaited = true;
  add_path(id);
}

void Policy::loaded(Id id) {
  if (chunks_[id].awaited) {
    leave(id);
    count_reuse(chunks_[id]);
    enter(id);
  }
  add_path(id);
}

Id Policy::to_write(const uint8_t* stem, uint16_t group, Id tenant) {
  if (tenant >= tenants_.size()) tenants_.resize(tenant + 1);
  Id id = find(stem);
  if (!id) {
    id = chunks_.add();
    Chunk& chunk = chunks_[id];
    std::memcpy(chunk.stem, stem, kStemBytes);
    chunk.group = group;
    chunk.tenant = tenant;
    chunk.resident = true;
    by_name_.insert(chunks_, id);
    if (!find_link(stem, stem + kNamespaceBytes)) by_link_.insert(chunks_, id);
    chunk.known = true;
    enter(id);
    chunk.missed = 0;
  } else if (!chunks_[id].resident) {
    leave(id);
    if (!chunks_[id].fresh) count_reuse(chunks_[id]);
    chunks_[id].missed = 0;
    chunks_[id].group = group;
    chunks_[id].tenant = tenant;
    chunks_[id].resident = true;
    enter(id);
  }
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
  for (; !path_.empty(); path_.pop_back()) {
    Id id = path_.back();
    Chunk& chunk = chunks_[id];
    chunk.on_path = false;
    if (chunk.resident) {
      leave(id);
      enter(id);
    }
    Id parent = parent_of(id);
    if (chunks_[parent].resident && chunks_[parent].on_path && chunks_[parent].level < chunk.level) {
      leave(parent);
      chunks_[parent].level = chunk.level;
      enter(parent);
    }
  }
  trim_rivals();
}

void Policy::spare(Id id) {
  add_path(id);
  refresh();
}

void Policy::grow(Id id, uint64_t bytes) {
  Chunk& chunk = chunks_[id];
  if (bytes <= chunk.weight) return;
  for (Rival& rival : rivals_) {
    if (holds(rival, chunk)) rival.used += bytes - chunk.weight;
  }
  count_traffic(bytes - chunk.weight);
  chunk.weight = bytes;
  trim_rivals();
}

// Scores

void Policy::count_reuse(Chunk& chunk) {
  for (int rival = 0; rival < kRivals; ++rival) {
    if (!(chunk.missed >> rival & 1)) rivals_[rival].hits += chunk.weight;
  }
  bool lru_hit = !(chunk.missed & 1);
  credit_ += double(chunk.weight) * (int(chunk.resident) - int(lru_hit));
  count_traffic(chunk.weight);
  chunk.missed = 0;
  chunk.awaited = false;
  chunk.level = std::min(chunk.level + 1, kLevels - 1);
}

void Policy::count_traffic(uint64_t bytes) {
  traffic_ += bytes;
  // Cap the credit, so that old gains over LRU cannot cover a long run of losses.
  credit_ = std::min(credit_ + kTolerance * bytes, 2.0 * capacity_);
  if ((since_decay_ += bytes) < capacity_) return;
  since_decay_ = 0;
  for (Rival& rival : rivals_) rival.hits *= 1 - 1.0 / kMemory;
}

// The history

Policy::StateList& Policy::state_list(const Chunk& chunk) {
  return chunk.resident ? groups_[chunk.group].levels[chunk.level] : evicted_;
}

bool Policy::holds(const Rival& rival, const Chunk& chunk) const {
  Id oldest = rival.oldest[chunk.level];
  return oldest && chunks_[oldest].tick <= chunk.tick;
}

// Makes a resident chunk the most recent, for us and for every rival.
void Policy::enter(Id id) {
  Chunk& chunk = chunks_[id];
  chunk.tick = ++tick_;
  chunk.seconds = seconds_;
  levels_[chunk.level].append(chunks_, id);
  state_list(chunk).append(chunks_, id);
  tenants_[chunk.tenant][chunk.level].append(chunks_, id);
  for (Rival& rival : rivals_) {
    rival.used += chunk.weight;
    if (!rival.oldest[chunk.level]) rival.oldest[chunk.level] = id;
  }
}

// Takes a chunk out of every list and every rival.
void Policy::leave(Id id) {
  Chunk& chunk = chunks_[id];
  if (chunk.resident) {
    tenants_[chunk.tenant][chunk.level].erase(chunks_, id);
  } else {
    --evicted_count_;
    evicted_bytes_ -= chunk.weight;
    if (!(chunk.missed & 1)) at_risk_ -= chunk.weight;
  }
  for (Rival& rival : rivals_) {
    if (!holds(rival, chunk)) continue;
    rival.used -= chunk.weight;
    if (rival.oldest[chunk.level] == id) rival.oldest[chunk.level] = chunk.by_level.next;
  }
  levels_[chunk.level].erase(chunks_, id);
  state_list(chunk).erase(chunks_, id);
}

void Policy::trim_rivals() {
  for (int index = 0; index < kRivals; ++index) {
    Rival& rival = rivals_[index];
    while (rival.used > capacity_) {
      Id& id = *std::max_element(rival.oldest.begin(), rival.oldest.end(),
                                 [&](Id a, Id b) { return staleness(rival, a) < staleness(rival, b); });
      Chunk& chunk = chunks_[id];
      rival.used -= chunk.weight;
      if (index == 0 && !chunk.resident && !(chunk.missed & 1)) at_risk_ -= chunk.weight;
      chunk.missed |= 1 << index;
      id = chunk.by_level.next;
    }
  }
}

void Policy::emptied(Id id) {
  Chunk& chunk = chunks_[id];
  state_list(chunk).erase(chunks_, id);
  tenants_[chunk.tenant][chunk.level].erase(chunks_, id);
  chunk.tenant = kNone;
  chunk.resident = false;
  evicted_.append(chunks_, id);
  ++evicted_count_;
  evicted_bytes_ += chunk.weight;
  if (!(chunk.missed & 1)) at_risk_ += chunk.weight;
}

void Policy::forget(Id id) {
  leave(id);
  by_name_.erase(chunks_, id);
  by_link_.erase(chunks_, id);
  chunks_.drop(id);
}

void Policy::trim_history(size_t objects) {
  size_t most = std::max(kSmallHistory, objects);
  while (evicted_count_ > most || evicted_bytes_ / kMemory > capacity_) forget(evicted_.first);
}

// Victims

double Policy::staleness(const Rival& rival, Id id) const {
  return id ? double(tick_ + 1 - chunks_[id].tick) / rival.weights[chunks_[id].level] : 0;
}

Id Policy::stalest(const Rival& rival, Scope scope) const {
  Id best = kNone;
  auto consider = [&](const auto& levels) {
    for (const auto& level : levels) {
      if (!is_current(level.first) && staleness(rival, level.first) > staleness(rival, best)) {
        best = level.first;
      }
    }
  };
  if (scope.tenant) {
    consider(tenants_[scope.tenant]);
  } else if (scope.group != Scope::kAnyGroup) {
    consider(groups_[scope.group].levels);
  } else {
    for (const Group& group : groups_) {
      if (!group.pinned) consider(group.levels);
    }
  }
  return best;
}

Id Policy::latest_of(Id tenant) const {
  Id latest = kNone;
  for (const auto& level : tenants_[tenant]) {
    if (chunks_[level.last].tick > chunks_[latest].tick) latest = level.last;
  }
  return latest;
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

Id Policy::victim(Scope scope) {
  const Rival* leader = &rivals_[0];
  for (const Rival& rival : rivals_) {
    if (rival.hits >= leader->hits) leader = &rival;
  }
  Id choice = stalest(*leader, scope);
  const Chunk& chunk = chunks_[choice];
  double opening = std::max(0.0, kOpeningChunks * chunk.weight - traffic_) * kTolerance;
  bool covered = (chunk.missed & 1) || double(at_risk_ + chunk.weight) <= credit_ + opening;
  return covered && !continues_write(choice) ? choice : stalest(rivals_[0], scope);
}

Id Policy::oldest(uint16_t group) const { return stalest(rivals_[0], {group}); }

std::vector<Id> Policy::used_since(uint64_t tick, size_t most) const {
  std::vector<Id> ends, used;
  for (const Group& group : groups_) {
    for (const StateList& level : group.levels) ends.push_back(level.last);
  }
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
  std::array<uint64_t, kRivals> used = {};
  uint64_t at_risk = 0, evicted = 0, listed = 0;
  for (int level = 0; level < kLevels; ++level) {
    uint64_t tick = 0;
    for (Id id = levels_[level].first; id; id = chunks_[id].by_level.next, ++listed) {
      const Chunk& chunk = chunks_[id];
      require(chunk.level == level && chunk.tick > tick && !chunk.on_path, "the history is out of order");
      require(find(chunk.stem) == id, "a chunk cannot be found");
      tick = chunk.tick;
      evicted += !chunk.resident;
      if (!chunk.resident && !(chunk.missed & 1)) at_risk += chunk.weight;
      for (int rival = 0; rival < kRivals; ++rival) used[rival] += holds(rivals_[rival], chunk) * chunk.weight;
    }
  }
  require(listed == chunks_.size() && evicted == evicted_count_, "chunks are miscounted");
  require(at_risk == at_risk_, "the bytes at risk are miscounted");
  for (int rival = 0; rival < kRivals; ++rival) {
    require(used[rival] == rivals_[rival].used && used[rival] <= capacity_, "a rival is miscounted");
  }
}

}  // namespace kvpool
