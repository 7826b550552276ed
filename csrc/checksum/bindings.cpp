// The Python module `kvpool_native._checksum`: writes and checks the headers of a whole batch of objects
// without the GIL. kvpool/remote/header.py describes the header, and passes in the xxhash library's function.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "../released_gil.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Starts = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Hash = uint64_t (*)(const void*, size_t);

constexpr size_t kMagicBytes = 8, kKeyAt = 16, kKeyBytes = 48, kHeaderBytes = 64;

struct Object {
  const uint8_t* key;
  uint8_t* header;
  size_t payload_bytes;
};

// The objects of one call. Each has its payload at its start, and its header just before that.
class Batch {
 public:
  Batch(const Memory& memory, const nb::bytes& keys, const Starts& starts)
      : memory_(memory.data()), keys_(static_cast<const uint8_t*>(keys.data())), starts_(starts.data()),
        size_(starts.size()) {
    if (keys.size() != size_ * kKeyBytes) throw std::invalid_argument("Each key needs one start.");
    for (size_t index = 0; index < size_; ++index) {
      const int64_t start = starts_[index];
      if (start < int64_t{kHeaderBytes} || uint64_t(start) + payload_bytes(index) > memory.size()) {
        throw std::invalid_argument("An object lies outside the memory.");
      }
    }
  }

  size_t size() const { return size_; }
  Object operator[](size_t index) const {
    return {keys_ + index * kKeyBytes, memory_ + starts_[index] - kHeaderBytes, payload_bytes(index)};
  }

 private:
  size_t payload_bytes(size_t index) const {
    const uint8_t* end = keys_ + (index + 1) * kKeyBytes;
    return size_t(end[-4]) << 24 | end[-3] << 16 | end[-2] << 8 | end[-1];
  }

  uint8_t* memory_;
  const uint8_t* keys_;
  const int64_t* starts_;
  size_t size_;
};

class Checksummer {
 public:
  Checksummer(const nb::bytes& magic, uintptr_t hash) : hash_(reinterpret_cast<Hash>(hash)) {
    if (magic.size() != kMagicBytes) throw std::invalid_argument("The magic has 8 bytes.");
    std::memcpy(magic_, magic.data(), kMagicBytes);
  }

  void seal(const Batch& batch) const {
    kvpool::ReleasedGil released;
    for (size_t index = 0; index < batch.size(); ++index) {
      const Object object = batch[index];
      std::memcpy(object.header + kKeyAt, object.key, kKeyBytes);
      std::memcpy(object.header, opening(object).bytes, kKeyAt);
    }
  }

  std::string check(const Batch& batch) const {
    kvpool::ReleasedGil released;
    std::string intact(batch.size(), 0);
    for (size_t index = 0; index < batch.size(); ++index) {
      const Object object = batch[index];
      intact[index] = !std::memcmp(object.header + kKeyAt, object.key, kKeyBytes) &&
                      !std::memcmp(object.header, opening(object).bytes, kKeyAt);
    }
    return intact;
  }

 private:
  struct Opening {
    uint8_t bytes[kKeyAt];
  };

  // What must stand before the key: the magic, and the big-endian checksum of the key and the payload.
  Opening opening(const Object& object) const {
    Opening result;
    std::memcpy(result.bytes, magic_, kMagicBytes);
    uint64_t checksum = hash_(object.header + kKeyAt, kKeyBytes + object.payload_bytes);
    for (size_t at = kKeyAt; at > kMagicBytes; checksum >>= 8) result.bytes[--at] = uint8_t(checksum);
    return result;
  }

  uint8_t magic_[kMagicBytes];
  Hash hash_;
};

}  // namespace

NB_MODULE(_checksum, module) {
  nb::set_leak_warnings(false);  // a daemon thread may be in a call at exit
  nb::class_<Checksummer>(module, "Checksummer")
      .def(nb::init<const nb::bytes&, uintptr_t>(), "magic"_a, "hash"_a)
      .def(
          "seal",
          [](const Checksummer& self, Memory memory, const nb::bytes& keys, Starts starts) {
            self.seal({memory, keys, starts});
          },
          "memory"_a.noconvert(), "keys"_a, "starts"_a)
      .def(
          "check",
          [](const Checksummer& self, Memory memory, const nb::bytes& keys, Starts starts) {
            const std::string intact = self.check({memory, keys, starts});
            return nb::bytes(intact.data(), intact.size());
          },
          "memory"_a.noconvert(), "keys"_a, "starts"_a);
}
