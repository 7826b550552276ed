// Where each object of one directory lies, as the records of its journal tell. Not thread-safe.
//
// It keeps a fingerprint in place of each key, so an object takes 27 to 54 bytes. Two keys with one fingerprint
// cost a miss, since a read compares the whole key. Whatever needs the keys reads the journal.
#pragma once

#include <array>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "record.h"

namespace kvpool::disk {

class Table {
 public:
  struct Totals {
    uint64_t objects = 0, bytes = 0;
  };
  using Namespace = std::array<uint8_t, kNamespaceBytes>;

  // Takes in what the records say, and returns the keys of the objects that they dropped.
  std::string apply(const Record* records, size_t count);
  // Completes each record that has no event yet, if the table has its key: with the place, the time of writing,
  // `directory`, and kStored or kReserved.
  void locate(Record* records, size_t count, uint8_t directory, bool with_reserved) const;
  // Per record: kStored or kReserved if its object is at the record's place, and otherwise kNoEvent.
  std::string states(const Record* records, size_t count) const;

  // Whether so many more objects make it rehash all, which takes long in a large table.
  bool grows_with(size_t more) const { return 4 * (totals_.objects + more) >= 3 * entries_.size(); }

  // Reserved objects count here and in `segments`, but not in `namespaces`.
  const Totals& totals() const { return totals_; }
  const std::map<Namespace, Totals>& namespaces() const { return namespaces_; }
  // The pages in use, for each segment that has any.
  const std::unordered_map<uint32_t, uint64_t>& segments() const { return segments_; }

 private:
  struct __attribute__((packed)) Entry {
    uint64_t fingerprint = 0;
    uint32_t segment = 0;
    uint32_t page : 30;
    uint32_t used : 1, stored : 1;
    uint32_t written = 0;  // seconds since 1970

    Entry() : page(0), used(0), stored(0) {}
    bool is_at(const Record& record) const { return used && segment == record.segment && page == record.page; }
    Event state() const { return stored ? kStored : kReserved; }
  };

  template <class Visit>
  void for_each(const Record* records, size_t count, Visit visit) const;
  // The position of the entry with this fingerprint, or of the free one where it belongs.
  size_t find(uint64_t fingerprint) const;
  void grow();
  void erase(size_t position);
  void count_in(const Entry& entry, const Record& record, int64_t sign);

  std::vector<Entry> entries_ = std::vector<Entry>(64);  // open addressing, with linear probing
  Totals totals_;
  std::map<Namespace, Totals> namespaces_;
  std::unordered_map<uint32_t, uint64_t> segments_;
};

}  // namespace kvpool::disk
