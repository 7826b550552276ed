#include "index.h"

#include <algorithm>
#include <chrono>

namespace kvpool {

namespace {

// Objects are moved to merge holes only once this fraction of the arena lies unused in them.
constexpr uint64_t kSlackDivisor = 32;
constexpr size_t kPrefetchKeys = 8;
constexpr uint32_t kPageBytes = 4096;
// One call of `expire` looks at this many chunks for their age, and drops about this many objects.
constexpr Id kAgedChunks = 1 << 16;
constexpr uint64_t kAgedObjects = 1 << 13;
constexpr uint8_t kFormat2Mark = 0x80;
constexpr std::string_view kRecords = "kvpool-table";

std::string_view space_of(const uint8_t* stem) {
  return {reinterpret_cast<const char*>(stem), kNamespaceBytes};
}

size_t count(Index::Keys keys) {
  if (keys.size() % kKeyBytes) throw std::invalid_argument("A key has 48 bytes.");
  return keys.size() / kKeyBytes;
}

const uint8_t* key_at(Index::Keys keys, size_t index) {
  return reinterpret_cast<const uint8_t*>(keys.data()) + index * kKeyBytes;
}

uint64_t size_of(const uint8_t* part) {
  return uint64_t(part[4]) << 24 | part[5] << 16 | part[6] << 8 | part[7];
}

// Keys of format 1 name no tenant, and count with the requests that have no salt.
uint64_t tenant_of(const uint8_t* key) {
  return key[kStemBytes + 1] & kFormat2Mark ? Tenants::name_of(key + kTenantAt) : 0;
}

bool belongs_to(const Chunk& chunk, std::string_view whose) {
  std::string_view stem(reinterpret_cast<const char*>(chunk.stem), kStemBytes);
  if (whose.size() == kNamespaceBytes) return chunk.known && space_of(chunk.stem) == whose;
  if (!whose.empty() && whose.size() != kTenantBytes) {
    throw std::invalid_argument("A namespace has 12 bytes, and a tenant 6.");
  }
  return chunk.known && space_of(chunk.stem) != kRecords && stem.substr(kTenantAt, whose.size()) == whose;
}

}  // namespace

Index::Index(uint64_t capacity, uint64_t overhead)
    : capacity_(capacity), overhead_(overhead), policy_(capacity), tenants_(capacity) {}

Index::Index(uint8_t* memory, uint64_t size, uint64_t header, uint64_t paged_from)
    : Index(size - size % Allocator::kAlignment, header) {
  paged_from_ = paged_from;
  allocator_.emplace(memory, capacity_);
}

void Index::set_rule(std::string_view space, uint64_t quota, double expiry, bool pinned) {
  uint16_t group = group_of(space);
  if (!group) {
    group = policy_.add_group();
    rules_.emplace_back();
    if (spaces_.count(space)) policy_.regroup(space.data(), group);
  }
  rules_[group] = {std::string(space), quota, expiry, pinned};
  policy_.set_pinned(group, pinned);
}

bool Index::enforce_quotas(uint64_t chunks) {
  read_clock();
  policy_.begin();
  for (int group = 1; group < int(rules_.size()); ++group) {
    const Rule& rule = rules_[group];
    while (chunks && rule.quota && bytes_of(rule.space) > rule.quota && evict_chunk(idle_victim({group}, group))) {
      --chunks;
    }
  }
  std::vector<Id> over;
  auto is_over = [&](Id id) { return tenants_[id].quota && tenants_[id].bytes > tenants_[id].quota; };
  for (auto [name, id] : tenants_.all()) {
    if (is_over(id)) over.push_back(id);
  }
  for (Id id : over) {
    while (chunks && is_over(id) && evict_chunk(idle_victim(Scope::of_tenant(id), 0))) --chunks;
  }
  policy_.trim_history(usage_.objects);
  return !chunks;
}

void Index::read_clock() {
  now_ = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

bool Index::is_too_old(Id chunk) const {
  return max_age_ && now_ - contents_[chunk].written_at > max_age_ && space_of(policy_[chunk].stem) != kRecords;
}

// Finding

Id Index::find(Id chunk, const uint8_t* part) const {
  auto matches = [&](const Object& object) {
    return object.chunk == chunk && load64(object.part) == load64(part);
  };
  Id first = contents_[chunk].objects.first;
  if (!first || matches(objects_[first])) return first;
  return table_.find(objects_, mix(mix(0, chunk), load64(part)), matches);
}

void Index::prefetch(Keys keys, size_t index) const {
  for (int step : {0, 1}) {
    size_t ahead = index + (2 - step) * kPrefetchKeys;
    if (ahead < count(keys)) policy_.prefetch(key_at(keys, ahead), step);
  }
}

// Calls visit(index, object) for each key that has an object, and miss(chunk) for another of a known chunk.
template <class Visit, class Miss>
void Index::for_each(Keys keys, Visit visit, Miss miss) {
  size_t total = count(keys);
  read_clock();
  Id chunk = kNone, object = kNone;
  for (size_t i = 0; i < total; ++i) {
    const uint8_t *key = key_at(keys, i), *part = key + kStemBytes;
    bool same_chunk = i && !std::memcmp(key, key - kKeyBytes, kNameBytes);
    if (!same_chunk && !(chunk = policy_.find_after(chunk, key))) {
      prefetch(keys, i);
      chunk = policy_.find(key);
    }
    // The objects of a chunk are mostly read in the order in which they were written.
    Id next = same_chunk ? objects_[object].siblings.next : kNone;
    object = next && load64(objects_[next].part) == load64(part) ? next : find(chunk, part);
    // A key that differs only in its parent is another key.
    if (object && load64(policy_[chunk].stem + kNameBytes) == load64(key + kNameBytes)) visit(i, object);
    if (chunk && !object) miss(chunk);
  }
}

std::string Index::peek(Keys keys) {
  std::string found(count(keys), 0);
  for_each(keys, [&](size_t i, Id id) { found[i] = can_serve(id); });
  return found;
}

std::vector<double> Index::written_at(Keys keys) {
  std::vector<double> times(count(keys));
  for_each(keys, [&](size_t i, Id id) { times[i] = contents_[objects_[id].chunk].written_at; });
  return times;
}

void Index::set_written_at(Keys keys, const double* times, size_t total) {
  if (total != count(keys)) throw std::invalid_argument("Each key needs one time.");
  for_each(keys, [&](size_t i, Id id) {
    double& written_at = contents_[objects_[id].chunk].written_at;
    written_at = std::min(written_at, times[i]);
  });
}

std::string Index::lookup(Keys keys) {
  std::string found(count(keys), 0);
  policy_.begin();
  auto visit = [&](size_t i, Id id) {
    if ((found[i] = can_serve(id))) policy_.looked_up(objects_[id].chunk);
  };
  for_each(keys, visit, [&](Id chunk) { policy_.missed(chunk); });
  policy_.refresh();
  return found;
}

// Leases

Loan Index::acquire(Keys keys, bool is_use) {
  Loan loan{std::vector<int64_t>(count(keys), kMissing), {}};
  policy_.begin();
  for_each(keys, [&](size_t i, Id id) {
    Object& object = objects_[id];
    if (!can_serve(id)) return;
    if (!object.loans++) usage_.leased += cost(object.part);
    ++usage_.leases;
    loan.offsets[i] = offset(id);
    loan.ticket.push_back(id);
    if (is_use) policy_.loaded(object.chunk);
  });
  policy_.refresh();
  return loan;
}

Loan Index::reserve(Keys keys, bool has_copies, bool may_decline) {
  Loan loan{std::vector<int64_t>(count(keys), kMissing), {}};
  std::vector<Id> chunks(loan.offsets.size());
  read_clock();
  for (size_t i = 0; max_age_ && i < chunks.size(); ++i) {
    Id chunk = policy_.find(key_at(keys, i));
    if (is_too_old(chunk)) usage_.expired += drop_chunk(chunk);
  }
  policy_.begin();
  uint64_t rest = 0;
  for (size_t i = 0; i < chunks.size(); ++i) {
    prefetch(keys, i);
    const uint8_t* key = key_at(keys, i);
    rest += cost(key + kStemBytes);
    Id tenant = tenants_.find_or_add(tenant_of(key));
    chunks[i] = policy_.to_write(key, group_of(space_of(key)), tenant);
    if (policy_[chunks[i]].tenant != tenant && !policy_.latest_of(tenant)) tenants_.drop(tenant);
  }
  while (contents_.end() < policy_.end()) contents_.add();
  policy_.refresh();
  // A later part of the prompt, which another thread has saved, would be of no use without this one.
  if (may_decline && !chunks.empty()) may_decline = !policy_[chunks.back()].children;
  for (size_t i = 0; i < chunks.size(); rest -= cost(key_at(keys, i++) + kStemBytes)) {
    const uint8_t* key = key_at(keys, i);
    if (!policy_[chunks[i]].resident) continue;  // evicted for a descendant that came before it
    if (std::memcmp(policy_[chunks[i]].stem, key, kStemBytes)) {
      if (contents_[chunks[i]].bytes) continue;
      policy_.relink(chunks[i], key);
    }
    if (find(chunks[i], key + kStemBytes)) {
      loan.offsets[i] = kPresent;
    } else if (may_decline && declines(chunks[i], cost(key + kStemBytes), rest)) {
      policy_.decline(chunks[i]);
      loan.offsets[i] = kDeclined;
      ++usage_.declined;
    } else if (Id id = create(chunks[i], key + kStemBytes, has_copies)) {
      loan.offsets[i] = offset(id);
      loan.ticket.push_back(id);
    }
  }
  for (Id chunk : chunks) {
    if (policy_[chunk].resident && !contents_[chunk].bytes) note_emptied(chunk);
  }
  usage_.refused += std::count(loan.offsets.begin(), loan.offsets.end(), kMissing);
  policy_.trim_history(usage_.objects);
  return loan;
}

std::string Index::commit(const Ticket& ticket) {
  check_ticket(ticket);
  std::string keys;
  for (Id id : ticket) {
    Object& object = objects_[id];
    if (object.committed || !object.chunk) {
      end_loan(id);
      continue;
    }
    object.committed = true;
    object.loans = object.to_wipe = 0;
    usage_.reserved -= cost(object.part);
    usage_.used += cost(object.part);
    ++usage_.objects;
    policy_.stored(object.chunk);
    keys += key_of(id);
  }
  return keys;
}

void Index::release(const Ticket& ticket) {
  disown(ticket);
  for (Id id : ticket) end_loan(id);
}

void Index::disown(const Ticket& ticket) {
  check_ticket(ticket);
  for (Id id : ticket) {
    if (!objects_[id].committed && objects_[id].chunk) unlist(id);
  }
}

void Index::check_ticket(const Ticket& ticket) const {
  for (Id id : ticket) {
    if (id >= objects_.end() || !objects_[id].loans) throw std::invalid_argument("The loan has ended.");
  }
}

void Index::end_loan(Id id) {
  Object& object = objects_[id];
  require(object.loans, "a loan ended twice");
  usage_.leases -= object.committed;
  if (--object.loans) return;
  if (object.committed) usage_.leased -= cost(object.part);
  if (!object.chunk) destroy(id);
}

// Making room

// Whether to keep out an object of `size` bytes. It and the keys that follow it have `rest` bytes.
bool Index::declines(Id chunk, uint64_t size, uint64_t rest) {
  const Chunk& writer = policy_[chunk];
  if (contents_[chunk].bytes || rules_[writer.group].pinned) return false;
  if (policy_.follows_declined(chunk)) return true;
  // A full arena may have some room in holes.
  if (writer.fresh || free() >= size + (allocator_ ? capacity_ / kSlackDivisor : 0)) return false;
  Id victim = fair_victim(chunk);
  bool is_fair = policy_[victim].tenant == writer.tenant || tenants_[writer.tenant].bytes >= tenants_.share();
  return victim && is_fair && policy_.prefers(victim, chunk, rest);
}

Id Index::create(Id chunk, const uint8_t* part, bool has_copies) {
  uint64_t size = cost(part);
  uint16_t group = policy_[chunk].group;
  std::string_view space = space_of(policy_[chunk].stem);

  // Evict nothing for an object that cannot fit in any case.
  uint64_t pinned = 0, quota = rules_[group].quota;
  for (const Rule& rule : rules_) {
    if (rule.pinned && rule.space != space) pinned += bytes_of(rule.space);
  }
  if (!size_of(part) || (quota && size > quota)) return kNone;
  if (const Tenant& tenant = tenants_[policy_[chunk].tenant]; tenant.quota && size > tenant.quota) return kNone;
  if (size + std::max(pinned, usage_.reserved + usage_.leased) > capacity_) return kNone;
  if (spaces_.size() >= kMaxNamespaces && !spaces_.count(space)) return kNone;

  policy_.grow(chunk, contents_[chunk].bytes + size);
  Id id = objects_.add();
  if (!make_room(id, part, chunk, has_copies)) {
    objects_.drop(id);
    return kNone;
  }
  Object& object = objects_[id];
  std::memcpy(object.part, part, sizeof object.part);
  object.chunk = chunk;
  object.loans = 1;
  table_.insert(objects_, id);
  contents_[chunk].objects.append(objects_, id);
  if (!contents_[chunk].bytes) contents_[chunk].written_at = now_;
  contents_[chunk].bytes += size;
  tenants_.count(policy_[chunk].tenant, 1, size);
  // The writer fills only the payload, and the rest must not keep an earlier object's bytes beyond an erasure.
  if (allocator_) allocator_->zero_around(object.block, overhead_, size_of(part));
  usage_.reserved += size;
  Space& totals = spaces_[std::string(space)];
  ++totals.objects;
  totals.bytes += size;
  return id;
}

bool Index::make_room(Id id, const uint8_t* part, Id chunk, bool has_copies) {
  uint64_t size = cost(part);
  uint16_t group = policy_[chunk].group;
  const Rule& rule = rules_[group];
  const Id tenant = policy_[chunk].tenant;
  auto evict_own = [&](Scope scope) {
    return evict_chunk(idle_victim(scope, group)) || (has_copies && evict_ancestor(chunk));
  };
  // A pinned namespace is left out of the first choice, so it then evicts its own chunks.
  auto evict_any = [&] {
    return evict_chunk(fair_victim(chunk)) ||
           (rule.pinned ? evict_own({group}) : has_copies && evict_ancestor(chunk));
  };
  auto widen = [&] {
    bool moved = allocator_->widen([&](Id owner) { return !objects_[owner].loans; });
    usage_.moved += moved;
    return moved;
  };
  while (rule.quota && bytes_of(rule.space) + size > rule.quota) {
    if (!evict_own({group})) return false;
  }
  while (tenants_[tenant].quota && tenants_[tenant].bytes + size > tenants_[tenant].quota) {
    if (!evict_own(Scope::of_tenant(tenant))) return false;
  }
  while (free() < size || objects_.size() > kMaxObjects) {
    if (!evict_any()) return false;
  }
  while (allocator_ && !(objects_[id].block = allocator_->allocate(size, alignment(part), id))) {
    bool roomy = free() >= size + capacity_ / kSlackDivisor;
    if (!(roomy && widen()) && !evict_any() && !widen()) return false;
  }
  return true;
}

// The policy's first choice that is neither leased nor in a pinned namespace other than the writer's.
Id Index::idle_victim(Scope scope, uint16_t writer_group) {
  auto is_idle = [this, writer_group](Id chunk) {
    uint16_t group = policy_[chunk].group;
    return !is_busy(chunk) && (!rules_[group].pinned || group == writer_group);
  };
  while (Id chunk = policy_.victim(scope, is_idle)) {
    if (is_idle(chunk)) return chunk;
    policy_.spare(chunk);
  }
  return kNone;
}

// Returns false for kNone.
bool Index::evict_chunk(Id chunk) {
  if (!chunk) return false;
  evicted_idle_.add(policy_.idle_seconds(chunk), contents_[chunk].bytes);
  evicted_age_.add(now_ - contents_[chunk].written_at, contents_[chunk].bytes);
  usage_.evicted += drop_chunk(chunk);
  return true;
}

// The victim that makes room for `writer`. A tenant that has too much goes before one that is within its share.
Id Index::fair_victim(Id writer) {
  Id chunk = idle_victim({}, 0), over = tenants_.most_over();
  Id owner = policy_[chunk].tenant, writing = policy_[writer].tenant;
  bool is_protected = chunk && over && tenants_[owner].bytes <= tenants_.share() &&
                      policy_.idle_seconds(policy_.latest_of(owner)) < tenant_idle_;
  if (!is_protected) return chunk;
  bool is_pinned = rules_[policy_[policy_.oldest(Scope::of_tenant(over))].group].pinned;
  if (Id excess = is_pinned ? kNone : idle_victim(Scope::of_tenant(over), 0)) return excess;
  return tenants_.has_too_much(writing) ? idle_victim(Scope::of_tenant(writing), 0) : chunk;
}

// Takes the nearest, so that the prompt's head stays.
bool Index::evict_ancestor(Id chunk) {
  Id id = policy_.parent_of(chunk);
  // Made-up keys can link in a circle.
  for (Id steps = policy_.end(); id && id != chunk && steps; id = policy_.parent_of(id), --steps) {
    if (contents_[id].bytes && !is_busy(id)) return evict_chunk(id);
  }
  return false;
}

bool Index::is_busy(Id chunk) const {
  for (Id id = contents_[chunk].objects.first; id; id = objects_[id].siblings.next) {
    if (objects_[id].loans) return true;
  }
  return false;
}

// Removing

void Index::remove(Keys keys) {
  std::vector<Id> found;
  for_each(keys, [&](size_t, Id id) { found.push_back(id); });
  for (Id id : found) {
    if (objects_[id].chunk) unlist(id);
  }
  policy_.trim_history(usage_.objects);
}

uint64_t Index::clear(std::string_view whose) {
  Id next = 1;
  return clear_some(whose, next, UINT64_MAX);
}

uint64_t Index::clear_some(std::string_view whose, Id& next, uint64_t work) {
  uint64_t dropped = 0;
  for (uint64_t visited = 0; next < policy_.end() && visited + dropped < work; ++next, ++visited) {
    if (!belongs_to(policy_[next], whose)) continue;
    dropped += drop_chunk(next);
    policy_.forget(next);
  }
  if (next >= policy_.end()) next = kNone;
  return dropped;
}

uint64_t Index::wipe_some(uint64_t next, uint64_t work) {
  auto mark = [&](Id id) { objects_[id].to_wipe = !objects_[id].chunk || !objects_[id].committed; };
  return allocator_ ? allocator_->wipe_some(next, work, mark) : 0;
}

void Index::evict(uint64_t bytes) {
  uint64_t before = free();
  read_clock();
  policy_.begin();
  while (free() - before < bytes && evict_chunk(fair_victim(kNone))) continue;
  policy_.trim_history(usage_.objects);
}

void Index::expire(double now) {
  policy_.set_time(now);
  policy_.begin();
  for (size_t group = 0; group < rules_.size(); ++group) {
    while (Id chunk = rules_[group].expiry ? policy_.oldest({int(group)}) : kNone) {
      if (now - policy_[chunk].seconds <= rules_[group].expiry) break;
      if (is_busy(chunk)) {
        policy_.spare(chunk);
      } else {
        usage_.expired += drop_chunk(chunk);
      }
    }
  }
  if (max_age_) drop_old_chunks();
  policy_.trim_history(usage_.objects);
}

// A chunk that comes from a tier may be of any age, so no list is in order of age. This goes round all chunks.
void Index::drop_old_chunks() {
  read_clock();
  uint64_t enough = usage_.expired + kAgedObjects;
  for (Id left = std::min(kAgedChunks, contents_.end()); left && usage_.expired < enough; --left, ++next_to_age_) {
    if (next_to_age_ >= contents_.end()) next_to_age_ = kNone;
    if (is_too_old(next_to_age_)) usage_.expired += drop_chunk(next_to_age_);
  }
}

void Index::note_emptied(Id chunk) {
  Id tenant = policy_[chunk].tenant;
  policy_.emptied(chunk);
  if (!policy_.latest_of(tenant)) tenants_.drop(tenant);
}

// Returns how many committed objects the chunk had.
uint64_t Index::drop_chunk(Id chunk) {
  uint64_t before = usage_.objects;
  while (Id id = contents_[chunk].objects.first) unlist(id);
  return before - usage_.objects;
}

// Nobody can find the object after this. Its memory is freed once no lease is left.
void Index::unlist(Id id) {
  Object& object = objects_[id];
  Id chunk = object.chunk;
  if (object.committed) {
    gone_ += key_of(id);
    --usage_.objects;
  }
  auto space = spaces_.find(space_of(policy_[chunk].stem));
  space->second.bytes -= cost(object.part);
  if (!--space->second.objects) spaces_.erase(space);
  table_.erase(objects_, id);
  contents_[chunk].objects.erase(objects_, id);
  tenants_.count(policy_[chunk].tenant, -1, cost(object.part));
  if (!(contents_[chunk].bytes -= cost(object.part))) note_emptied(chunk);
  object.chunk = kNone;
  if (!object.loans) destroy(id);
}

void Index::destroy(Id id) {
  const Object& object = objects_[id];
  (object.committed ? usage_.used : usage_.reserved) -= cost(object.part);
  if (object.to_wipe) allocator_->zero_around(object.block, 0, 0);
  if (allocator_) allocator_->free(object.block);
  objects_.drop(id);
}

std::string Index::take_evicted(bool one_per_chunk) {
  std::string all, firsts;
  all.swap(gone_);
  if (!one_per_chunk) return all;
  for (size_t at = 0; at < all.size(); at += kKeyBytes) {
    if (!at || std::memcmp(&all[at], &all[at - kKeyBytes], kNameBytes)) firsts.append(all, at, kKeyBytes);
  }
  return firsts;
}

// Statistics

std::string Index::used_since(uint64_t tick, size_t most) const {
  std::string keys;
  for (Id chunk : policy_.used_since(tick, most)) {
    if (count(keys) >= most) break;
    add_keys(chunk, keys);
  }
  return keys;
}

std::string Index::keys_some(std::string_view whose, Id& next, uint64_t work) const {
  std::string keys;
  for (uint64_t visited = 0; next < policy_.end() && visited + count(keys) < work; ++next, ++visited) {
    if (belongs_to(policy_[next], whose)) add_keys(next, keys);
  }
  if (next >= policy_.end()) next = kNone;
  return keys;
}

void Index::add_keys(Id chunk, std::string& keys) const {
  for (Id id = contents_[chunk].objects.first; id; id = objects_[id].siblings.next) {
    if (objects_[id].committed) keys += key_of(id);
  }
}

std::string Index::key_of(Id id) const {
  std::string key(reinterpret_cast<const char*>(policy_[objects_[id].chunk].stem), kStemBytes);
  return key.append(reinterpret_cast<const char*>(objects_[id].part), kKeyBytes - kStemBytes);
}

uint64_t Index::cost(const uint8_t* part) const {
  uint64_t unit = allocator_ ? alignment(part) : 1;
  return (size_of(part) + overhead_ + unit - 1) & ~(unit - 1);
}

uint32_t Index::alignment(const uint8_t* part) const {
  return size_of(part) + overhead_ >= paged_from_ ? kPageBytes : Allocator::kAlignment;
}

int64_t Index::offset(Id id) const { return allocator_ ? allocator_->offset(objects_[id].block) + overhead_ : 0; }

uint16_t Index::group_of(std::string_view space) const {
  size_t group = rules_.size() - 1;
  while (group && rules_[group].space != space) --group;
  return uint16_t(group);
}

uint64_t Index::bytes_of(std::string_view space) const {
  auto found = spaces_.find(space);
  return found == spaces_.end() ? 0 : found->second.bytes;
}

size_t Index::bytes() const {
  return policy_.bytes() + objects_.bytes() + table_.bytes() + contents_.bytes() +
         (allocator_ ? allocator_->bytes() : 0);
}

void Index::check() const {
  Usage sum;
  uint64_t listed = 0;
  for (Id id = 1; id < objects_.end(); ++id) {
    const Object& object = objects_[id];
    if (!object.chunk && !object.loans) continue;
    (object.committed ? sum.used : sum.reserved) += cost(object.part);
    if (object.committed && object.loans) sum.leased += cost(object.part);
    if (object.committed) sum.leases += object.loans;
    if (!object.chunk) continue;
    require(find(object.chunk, object.part) == id, "an object cannot be found");
    sum.objects += object.committed;
    listed += cost(object.part);
  }
  require(sum.used == usage_.used && sum.reserved == usage_.reserved, "bytes are miscounted");
  require(sum.leased == usage_.leased && sum.leases == usage_.leases, "leases are miscounted");
  require(sum.objects == usage_.objects, "objects are miscounted");
  require(sum.used + sum.reserved <= capacity_, "the capacity is exceeded");
  require(free() + sum.used + sum.reserved == capacity_, "free, used and reserved do not add up");
  if (allocator_) allocator_->check();
  uint64_t of_tenants = 0;
  for (auto [name, id] : tenants_.all()) {
    require(tenants_[id].bytes && policy_.latest_of(id), "a tenant without chunks is listed");
    of_tenants += tenants_[id].bytes;
  }
  require(of_tenants == listed, "tenants are miscounted");
  for (const auto& space : spaces_) listed -= space.second.bytes;
  require(!listed, "namespaces are miscounted");
  for (Id chunk = 1; chunk < policy_.end(); ++chunk) {
    require(policy_[chunk].resident == (contents_[chunk].bytes > 0), "the policy disagrees on a chunk");
  }
  policy_.check();
}

}  // namespace kvpool
