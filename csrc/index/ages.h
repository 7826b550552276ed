// A histogram of bytes by age. Each bucket's bound is a fifth above the last, from 0.125 s to about 50 days.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace kvpool {

struct AgeHistogram {
  static constexpr int kBuckets = 101, kPerDoubling = 4;
  static constexpr double kFirstBound = 0.125;

  std::array<uint64_t, kBuckets> bytes = {};

  static double bound(int bucket) { return kFirstBound * std::exp2(double(bucket) / kPerDoubling); }

  void add(double seconds, uint64_t size) {
    double bucket = std::ceil(kPerDoubling * std::log2(std::max(seconds / kFirstBound, 1.0)));
    bytes[int(std::min<double>(bucket, kBuckets - 1))] += size;
  }
};

}  // namespace kvpool
