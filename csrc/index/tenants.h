// The tenants that have chunks in an index: their bytes, their quotas, and which of them has too much.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <unordered_map>

#include "containers.h"

namespace kvpool {

constexpr size_t kTenantAt = 26, kTenantBytes = 6;  // within a key

struct Tenant {
  uint64_t name = 0;                // its 6 bytes; 0 for requests without a salt
  uint64_t objects = 0, bytes = 0;  // reservations included
  uint64_t quota = 0;               // 0 is none
};

class Tenants {
 public:
  using Quotas = std::unordered_map<uint64_t, uint64_t>;

  explicit Tenants(uint64_t capacity) : capacity_(capacity) {}

  static uint64_t name_of(const void* bytes) {
    uint64_t name = 0;
    std::memcpy(&name, bytes, kTenantBytes);
    return name;
  }

  const Tenant& operator[](Id id) const { return tenants_[id]; }
  const std::unordered_map<uint64_t, Id>& all() const { return ids_; }

  Id find_or_add(uint64_t name) {
    Id& id = ids_[name];
    if (!id) tenants_[id = tenants_.add()] = {name, 0, 0, quota_of(name)};
    return id;
  }

  void drop(Id id) {
    ids_.erase(tenants_[id].name);
    tenants_.drop(id);
  }

  // Adds an object to a tenant, or with a `sign` of -1 takes one away.
  void count(Id id, int sign, uint64_t bytes) {
    Tenant& tenant = tenants_[id];
    bool was_large = is_large(tenant);
    tenant.objects += sign;
    tenant.bytes += sign * bytes;
    if (is_large(tenant) && !was_large) large_.push_back(id);
    if (was_large && !is_large(tenant)) large_.erase(std::find(large_.begin(), large_.end(), id));
  }

  void set_quotas(uint64_t each, Quotas named) {
    each_quota_ = each;
    named_quotas_ = std::move(named);
    for (auto [name, id] : ids_) tenants_[id].quota = quota_of(name);
  }

  // An equal part of the capacity for each tenant.
  uint64_t share() const { return capacity_ / std::max<size_t>(ids_.size(), 1); }
  // Whether a tenant must make room before those that are within their share.
  bool has_too_much(Id id) const { return is_large(tenants_[id]) && tenants_[id].bytes > share(); }

  // The largest tenant, if it has too much.
  Id most_over() const {
    auto smaller = [&](Id a, Id b) { return tenants_[a].bytes < tenants_[b].bytes; };
    auto largest = std::max_element(large_.begin(), large_.end(), smaller);
    return largest != large_.end() && has_too_much(*largest) ? *largest : kNone;
  }

 private:
  // With a salt for each conversation, an equal share would be that of an average conversation, and finished
  // short ones would push out long ones that go on. So a tenant may always grow to this fraction of the pool.
  static constexpr uint64_t kLargeDivisor = 16;

  bool is_large(const Tenant& tenant) const { return tenant.bytes > capacity_ / kLargeDivisor; }

  uint64_t quota_of(uint64_t name) const {
    auto named = named_quotas_.find(name);
    return named != named_quotas_.end() ? named->second : name ? each_quota_ : 0;
  }

  uint64_t capacity_, each_quota_ = 0;
  Quotas named_quotas_;
  Slab<Tenant> tenants_;
  std::unordered_map<uint64_t, Id> ids_;
  std::vector<Id> large_;
};

}  // namespace kvpool
