// Random calls on the index, well-formed or not, for a run under sanitizers. Every object is filled with
// bytes that follow from its key, and is checked whenever it is lent and again when it is given back.
#include <algorithm>
#include <cstdio>
#include <random>

#include "index.h"

using namespace kvpool;

namespace {

constexpr size_t kStem = 40;

struct Lent {
  std::string keys;
  Loan loan;
  bool writing;
};

uint64_t size_at(const std::string& keys, size_t index) {
  auto part = reinterpret_cast<const uint8_t*>(&keys[index * kKeyBytes + kStem]);
  return uint64_t(part[4]) << 24 | part[5] << 16 | part[6] << 8 | part[7];
}

class Run {
 public:
  explicit Run(unsigned seed)
      : random_(seed), memory_(2048 << seed % 6), index_(memory_.data(), memory_.size()), wild_(seed % 2) {
    if (seed % 3) return;
    index_.set_rule(space(1), memory_.size() / 4, 0, seed % 4 == 0);
    index_.set_rule(space(2), 0, 30, false);
    index_.set_expiry(200);
  }

  Usage play(int steps) {
    for (int now = 0; now < steps; ++now) {
      step(now);
      if (now % 8 == 0) index_.check();
    }
    while (!lent_.empty()) give_back();
    for (int number = 0; number < 3; ++number) index_.clear(space(number));
    index_.check();
    require(index_.free() == memory_.size() && !index_.history(), "something outlived its namespace");
    for (wiped_ = 0; (wiped_ = index_.wipe_some(wiped_, 500));) continue;
    require(std::count(memory_.begin(), memory_.end(), 0) == int64_t(memory_.size()), "a wipe left bytes");
    return index_.usage();
  }

 private:
  unsigned below(unsigned limit) { return random_() % limit; }
  static std::string space(int number) { return std::string(kNamespaceBytes, char('a' + number)); }

  // A stretch of a path down a binary tree. A wild run also makes up parents and sizes, and repeats keys.
  std::string keys() {
    std::string all;
    int number = below(3), tenant = below(3), skip = below(3) ? 0 : below(6);
    for (uint64_t parent = 0, chunk = 1, left = 1 + below(9); left--; parent = chunk, chunk += chunk + below(2)) {
      if (wild_ && !below(8)) chunk = 1 + below(16);
      if (wild_ && !below(8)) parent = below(16);
      if (skip-- > 0) continue;
      for (int shard = 0; shard <= number; ++shard) {
        uint32_t size = 1 + (chunk * 97 + shard * 31) % (100 << 2 * number);
        if (wild_ && !below(30)) size = below(2) ? below(3) : random_();
        std::string key = space(number) + std::string(kKeyBytes - kNamespaceBytes, 0);
        std::memcpy(&key[kNamespaceBytes], &chunk, 8);
        std::memcpy(&key[kNameBytes], &parent, 8);
        key[kTenantAt] = char(tenant);
        key[kStem + 1] = char(wild_ && !below(8) ? 0 : 0x80);
        key[kStem + 3] = char(shard);
        for (int byte = 0; byte < 4; ++byte) key[kKeyBytes - 1 - byte] = char(size >> 8 * byte);
        all += key;
      }
    }
    return all;
  }

  void fill_or_verify(const Lent& lent, bool fill) {
    for (size_t i = 0; i < lent.loan.offsets.size(); ++i) {
      if (lent.loan.offsets[i] < 0) continue;
      uint64_t stamp = std::hash<std::string>()(lent.keys.substr(i * kKeyBytes, kKeyBytes));
      uint8_t* bytes = memory_.data() + lent.loan.offsets[i];
      for (uint64_t at = 0, size = size_at(lent.keys, i); at < size; at += std::max<uint64_t>(1, (size - at) / 4)) {
        uint8_t right = uint8_t(mix(stamp, at));
        if (fill) bytes[at] = right;
        require(bytes[at] == right, "an object has a wrong byte");
      }
    }
  }

  void give_back() {
    std::swap(lent_[below(lent_.size())], lent_.back());
    Lent& lent = lent_.back();
    fill_or_verify(lent, false);
    if (lent.writing && below(8)) {
      index_.commit(lent.loan.ticket);
    } else {
      index_.release(lent.loan.ticket);
    }
    lent_.pop_back();
  }

  void step(int now) {
    unsigned choice = below(100);
    std::string some = keys();
    if (lent_.size() > below(6)) give_back();
    if (choice < 70) {
      bool writing = choice < 45;
      lent_.push_back({some, writing ? index_.reserve(some, !below(3), below(2)) : index_.acquire(some, below(4)), writing});
      fill_or_verify(lent_.back(), writing);
    } else if (choice < 88) {
      require(index_.peek(some) == index_.lookup(some), "a lookup and a peek disagree");
    } else if (choice < 91) {
      index_.remove(some);
      require(index_.peek(some).find('\1') == std::string::npos, "a removed object is there");
    } else if (choice < 93 && !lent_.empty()) {
      index_.disown(lent_[0].loan.ticket);
    } else if (choice < 98) {
      index_.expire(now);
      index_.set_handing_over(!below(8));
      index_.take_evicted(below(2));
    } else if (choice == 98) {
      index_.evict(below(2000));
    } else if (!below(2)) {
      index_.clear(below(2) ? space(below(3)) : std::string(1, char(below(3))) + std::string(kTenantBytes - 1, 0));
    } else if (below(2)) {
      index_.set_tenant_quotas(below(2) * below(memory_.size()), {{1, below(memory_.size())}});
      index_.enforce_quotas(below(20));
    } else {
      index_.set_rule(space(below(3)), below(2) * below(memory_.size()), 0, !below(4));
    }
    if (!below(4)) wiped_ = index_.wipe_some(wiped_, below(3000));
  }

  std::mt19937 random_;
  std::vector<uint8_t> memory_;
  Index index_;
  bool wild_;
  uint64_t wiped_ = 0;
  std::vector<Lent> lent_;
};

}  // namespace

int main(int, char** arguments) {
  Usage sum;
  for (unsigned seed = 0, seeds = std::stoi(arguments[1]); seed < seeds; ++seed) {
    try {
      Usage usage = Run(seed).play(1000);
      sum.evicted += usage.evicted, sum.expired += usage.expired;
      sum.refused += usage.refused, sum.moved += usage.moved, sum.declined += usage.declined;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "seed %u: %s\n", seed, error.what());
      return 1;
    }
  }
  require(sum.evicted && sum.expired && sum.refused && sum.moved && sum.declined, "a path was never taken");
  std::puts("ok");
}
