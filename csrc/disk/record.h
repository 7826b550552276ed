// A record of the disk store's journal, which also ends each object's slot. docs/reference/object-format.md describes both.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace kvpool::disk {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Records are stored as they lie in memory.");

constexpr size_t kPageBytes = 4096, kKeyBytes = 48, kNamespaceBytes = 12, kHeaderBytes = 64;

enum Event : uint8_t { kNoEvent = 0, kReserved = 'W', kCommitted = 'C', kStored = 'S', kDropped = 'D' };

// A 64-bit hash of whole 8-byte words.
inline uint64_t hash_words(const void* bytes, size_t count) {
  uint64_t state = 0;
  for (size_t i = 0; i < count; ++i) {
    uint64_t word;
    std::memcpy(&word, static_cast<const uint8_t*>(bytes) + 8 * i, 8);
    __uint128_t product = __uint128_t(state ^ word ^ 0x2545f4914f6cdd1dULL) * 0x9e3779b97f4a7c15ULL;
    state = uint64_t(product) ^ uint64_t(product >> 64);
  }
  return state;
}

struct __attribute__((packed)) Record {
  uint8_t key[kKeyBytes];
  uint64_t time;     // nanoseconds since 1970
  uint32_t segment;  // 0 for an object with a file of its own, as 0.1.0 wrote them
  uint32_t page;
  uint8_t event;
  uint8_t directory;  // in memory only: which of a client's directories holds the object
  uint16_t unused;
  uint32_t check;

  uint64_t payload_bytes() const { return uint64_t(key[44]) << 24 | key[45] << 16 | key[46] << 8 | key[47]; }
  uint64_t value_bytes() const { return kHeaderBytes + payload_bytes(); }
  uint64_t pages() const { return (value_bytes() + sizeof(Record) + kPageBytes - 1) / kPageBytes; }
  uint64_t fingerprint() const { return hash_words(key, kKeyBytes / 8); }
  uint32_t checksum() const {
    uint64_t words[] = {hash_words(this, 8), event};
    return uint32_t(hash_words(words, 2));
  }
};
static_assert(sizeof(Record) == 72);

}  // namespace kvpool::disk
