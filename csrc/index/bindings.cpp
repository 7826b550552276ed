// The Python module `kvpool_native._index`. Calls keep the GIL, which is what serialises them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "index.h"

namespace nb = nanobind;
using namespace nb::literals;
using kvpool::Index;

namespace {

using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

template <class Items>
nb::bytes pack(const Items& items) {
  return nb::bytes(items.data(), items.size() * sizeof(items[0]));
}

nb::tuple pack_loan(const kvpool::Loan& loan) { return nb::make_tuple(pack(loan.offsets), pack(loan.ticket)); }

kvpool::Ticket ticket(const nb::bytes& bytes) {
  kvpool::Ticket ids(bytes.size() / sizeof(kvpool::Id));
  if (!ids.empty()) std::memcpy(ids.data(), bytes.c_str(), ids.size() * sizeof(kvpool::Id));
  return ids;
}

nb::dict usage(const Index& index) {
  const kvpool::Usage& usage = index.usage();
  nb::dict all;
  all["capacity"] = index.capacity();
  all["used"] = usage.used;
  all["free"] = index.free();
  all["reserved"] = usage.reserved;
  all["leased"] = usage.leased;
  all["objects"] = usage.objects;
  all["leases"] = usage.leases;
  all["evicted"] = usage.evicted;
  all["expired"] = usage.expired;
  all["refused"] = usage.refused;
  all["declined"] = usage.declined;
  all["moved"] = usage.moved;
  all["history"] = index.history();
  all["index_bytes"] = index.bytes();
  return all;
}

nb::list namespaces(const Index& index) {
  nb::list all;
  for (const auto& [name, space] : index.spaces()) {
    all.append(nb::make_tuple(pack(name), space.objects, space.bytes));
  }
  return all;
}

nb::list tenants(const Index& index) {
  nb::list all;
  for (auto [name, id] : index.tenants().all()) {
    const kvpool::Tenant& tenant = index.tenants()[id];
    all.append(nb::make_tuple(nb::bytes(&tenant.name, kvpool::kTenantBytes), tenant.objects, tenant.bytes, tenant.quota));
  }
  return all;
}

void set_tenant_quotas(Index& index, uint64_t each, const nb::dict& named) {
  kvpool::Tenants::Quotas quotas;
  for (auto [key, quota] : named) {
    auto name = nb::cast<nb::bytes>(key);
    if (name.size() != kvpool::kTenantBytes) throw std::invalid_argument("A tenant has 6 bytes.");
    quotas[kvpool::Tenants::name_of(name.c_str())] = nb::cast<uint64_t>(quota);
  }
  index.set_tenant_quotas(each, std::move(quotas));
}

void set_written_at(Index& index, const nb::bytes& keys, const nb::bytes& packed) {
  std::vector<double> times(packed.size() / sizeof(double));
  if (!times.empty()) std::memcpy(times.data(), packed.c_str(), times.size() * sizeof(double));
  index.set_written_at(view(keys), times.data(), times.size());
}

nb::list buckets(const kvpool::AgeHistogram& ages) {
  nb::list all;
  for (int bucket = 0; bucket < ages.kBuckets; ++bucket) {
    if (ages.bytes[bucket]) all.append(nb::make_tuple(ages.bound(bucket), ages.bytes[bucket]));
  }
  return all;
}

}  // namespace

NB_MODULE(_index, module) {
  using Bytes = const nb::bytes&;
  nb::set_leak_warnings(false);  // a daemon thread may hold an index at exit
  nb::class_<Index>(module, "Index")
      .def(nb::init<uint64_t, uint64_t>(), "capacity"_a, "overhead"_a = 0)
      .def_static(
          "over",
          [](Memory memory, uint64_t header, uint64_t paged_from) {
            return new Index(memory.data(), memory.size(), header, paged_from);
          },
          "memory"_a.noconvert(), "header"_a = 0, "paged_from"_a = UINT64_MAX, nb::keep_alive<0, 1>())
      .def("set_rule", [](Index& self, Bytes space, uint64_t quota, double expiry,
                          bool pinned) { self.set_rule(view(space), quota, expiry, pinned); })
      .def("set_expiry", &Index::set_expiry)
      .def("set_tenant_quotas", &set_tenant_quotas)
      .def("set_tenant_idle", &Index::set_tenant_idle)
      .def("enforce_quotas", &Index::enforce_quotas)
      .def("set_max_age", &Index::set_max_age)
      .def("written_at", [](Index& self, Bytes keys) { return pack(self.written_at(view(keys))); })
      .def("set_written_at", &set_written_at)
      .def("peek", [](Index& self, Bytes keys) { return pack(self.peek(view(keys))); })
      .def("lookup", [](Index& self, Bytes keys) { return pack(self.lookup(view(keys))); })
      .def(
          "reserve",
          [](Index& self, Bytes keys, bool copies, bool may_decline) {
            return pack_loan(self.reserve(view(keys), copies, may_decline));
          },
          "keys"_a, "has_copies"_a = false, "may_decline"_a = false)
      .def("set_handing_over", &Index::set_handing_over)
      .def(
          "acquire", [](Index& self, Bytes keys, bool use) { return pack_loan(self.acquire(view(keys), use)); },
          "keys"_a, "is_use"_a = true)
      .def("commit", [](Index& self, Bytes ids) { return pack(self.commit(ticket(ids))); })
      .def("release", [](Index& self, Bytes ids) { self.release(ticket(ids)); })
      .def("disown", [](Index& self, Bytes ids) { self.disown(ticket(ids)); })
      .def("remove", [](Index& self, Bytes keys) { self.remove(view(keys)); })
      .def("clear", [](Index& self, Bytes space) { return self.clear(view(space)); })
      .def("clear_some",
           [](Index& self, Bytes space, kvpool::Id next, uint64_t work) {
             uint64_t dropped = self.clear_some(view(space), next, work);
             return nb::make_tuple(dropped, next);
           })
      .def("keys_some",
           [](Index& self, Bytes whose, kvpool::Id next, uint64_t work) {
             std::string keys = self.keys_some(view(whose), next, work);
             return nb::make_tuple(pack(keys), next);
           })
      .def("wipe_some", &Index::wipe_some)
      .def("evict", &Index::evict)
      .def("expire", &Index::expire)
      .def(
          "take_evicted", [](Index& self, bool one) { return pack(self.take_evicted(one)); },
          "one_per_chunk"_a = false)
      .def("used_since", [](Index& self, uint64_t tick, size_t most) { return pack(self.used_since(tick, most)); })
      .def("tick", &Index::tick)
      .def("usage", &usage)
      .def("namespaces", &namespaces)
      .def("tenants", &tenants)
      .def("evicted_idle", [](Index& self) { return buckets(self.evicted_idle()); })
      .def("evicted_age", [](Index& self) { return buckets(self.evicted_age()); })
      .def("check", &Index::check);
}
