#include "table.h"

#include <algorithm>

namespace kvpool::disk {

// Calls visit(index, fingerprint) for each record. Entries are prefetched, as nearly each is a cache miss.
template <class Visit>
void Table::for_each(const Record* records, size_t count, Visit visit) const {
  constexpr size_t kGroup = 16;
  uint64_t fingerprints[kGroup];
  for (size_t start = 0; start < count; start += kGroup) {
    size_t size = std::min(kGroup, count - start);
    for (size_t i = 0; i < size; ++i) {
      fingerprints[i] = records[start + i].fingerprint();
      __builtin_prefetch(&entries_[fingerprints[i] & (entries_.size() - 1)]);
    }
    for (size_t i = 0; i < size; ++i) visit(start + i, fingerprints[i]);
  }
}

std::string Table::apply(const Record* records, size_t count) {
  std::string dropped;
  for_each(records, count, [&](size_t index, uint64_t fingerprint) {
    const Record& record = records[index];
    if (!record.payload_bytes()) return;
    if (grows_with(0)) grow();
    size_t position = find(fingerprint);
    Entry& entry = entries_[position];
    if (record.event == kReserved || record.event == kStored) {
      bool stored = record.event == kStored || (entry.is_at(record) && entry.stored);
      if (entry.used) count_in(entry, record, -1);
      entry.fingerprint = fingerprint;
      entry.segment = record.segment;
      entry.page = record.page;
      entry.used = true;
      entry.stored = stored;
      entry.written = uint32_t(record.time / 1'000'000'000);
      count_in(entry, record, 1);
    } else if (record.event == kCommitted && entry.is_at(record)) {
      count_in(entry, record, -1);
      entry.stored = true;
      count_in(entry, record, 1);
    } else if (record.event == kDropped && entry.is_at(record)) {
      count_in(entry, record, -1);
      erase(position);
      dropped.append(reinterpret_cast<const char*>(record.key), kKeyBytes);
    }
  });
  return dropped;
}

void Table::locate(Record* records, size_t count, uint8_t directory, bool with_reserved) const {
  for_each(records, count, [&](size_t index, uint64_t fingerprint) {
    Record& record = records[index];
    const Entry& entry = entries_[find(fingerprint)];
    if (record.event != kNoEvent || !entry.used || !(entry.stored || with_reserved)) return;
    record.time = uint64_t(entry.written) * 1'000'000'000;
    record.segment = entry.segment;
    record.page = entry.page;
    record.event = entry.state();
    record.directory = directory;
  });
}

std::string Table::states(const Record* records, size_t count) const {
  std::string states(count, kNoEvent);
  for_each(records, count, [&](size_t index, uint64_t fingerprint) {
    const Entry& entry = entries_[find(fingerprint)];
    if (entry.is_at(records[index])) states[index] = entry.state();
  });
  return states;
}

size_t Table::find(uint64_t fingerprint) const {
  size_t mask = entries_.size() - 1, position = fingerprint & mask;
  while (entries_[position].used && entries_[position].fingerprint != fingerprint) position = (position + 1) & mask;
  return position;
}

void Table::grow() {
  std::vector<Entry> old(2 * entries_.size());
  old.swap(entries_);
  for (const Entry& entry : old) {
    if (entry.used) entries_[find(entry.fingerprint)] = entry;
  }
}

// Moves later entries back into the gap, so that no search ends early at it.
void Table::erase(size_t gap) {
  size_t mask = entries_.size() - 1;
  for (size_t next = (gap + 1) & mask; entries_[next].used; next = (next + 1) & mask) {
    if (((next - entries_[next].fingerprint) & mask) < ((next - gap) & mask)) continue;
    entries_[gap] = entries_[next];
    gap = next;
  }
  entries_[gap] = Entry();
}

void Table::count_in(const Entry& entry, const Record& record, int64_t sign) {
  auto add = [&](Totals& totals) {
    totals.bytes += sign * record.payload_bytes();
    return totals.objects += sign;
  };
  add(totals_);
  if (!(segments_[uint32_t(entry.segment)] += sign * record.pages())) segments_.erase(uint32_t(entry.segment));
  if (!entry.stored) return;
  Namespace name;
  std::memcpy(name.data(), record.key, kNamespaceBytes);
  if (!add(namespaces_[name])) namespaces_.erase(name);
}

}  // namespace kvpool::disk
