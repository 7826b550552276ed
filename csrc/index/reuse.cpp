#include "reuse.h"

#include <algorithm>
#include <cmath>

namespace kvpool {

namespace {

// In units of the clock: the densities are renewed this often, and old counts fade over this long.
constexpr double kLearnEvery = 0.25, kMemory = 32;
// A class has few samples, so it borrows a share of the counts of others. The share is this for each step between
// their gaps, this again if their levels differ, and at least this within a level.
constexpr float kGapShare = 0.5, kLevelShare = 0.125, kLeastShare = 1.0 / 256;
constexpr int kFurthestGap = 2;
// Without evidence, it is as if this share of the pool had waited, and this share of that had been reused.
constexpr float kPriorWaiting = 1.0 / 16, kPriorHits = 1.0 / 64;

}  // namespace

int ReuseModel::bin(double time, int bins) {
  float octaves = std::log2(float(time) + 1e-9f) - kFirstOctave;
  return int(std::clamp(octaves * bins / kOctaves, 0.0f, bins - 1.0f));
}

int ReuseModel::class_of(const ReuseRecord& record) {
  if (record.looked_up) return kLookedUp;
  return record.reuses * kGaps + (record.gap ? 1 + bin(record.gap, kGaps - 1) : 0);
}

float ReuseModel::density(const ReuseRecord& record) {
  if (idle(record) > kMemory) return 0;
  int own = class_of(record);
  if (!has_densities_[own]) densities_[own] = evidence(own).densities();
  has_densities_[own] = true;
  return densities_[own][bin(idle(record), kAges)];
}

void ReuseModel::touch(ReuseRecord& record) const {
  if (idle(record) > record.longest_idle) {
    record.longest_idle = idle(record);
    record.longest_class = class_of(record);
  }
  record.used_at = now_;
}

void ReuseModel::count_reuse(ReuseRecord& record, double size) {
  // A looked-up chunk had to outlast two waits: for the lookup, and then for the load.
  if (record.looked_up && idle(record) <= record.longest_idle) {
    counts_[kLookedUp].hits[bin(idle(record), kAges)] += size;
  }
  touch(record);
  if (record.longest_idle) counts_[record.longest_class].hits[bin(record.longest_idle, kAges)] += size;
  // The mean follows the last few gaps. It is harmonic, so that one long pause does not hide a quick pace.
  record.reuses = std::min(record.reuses + 1, kLevels - 1);
  float gap = record.longest_idle + 1.0f / (1 << -kFirstOctave), weight = 1.0f / record.reuses;
  record.gap = record.gap ? 1 / ((1 - weight) / record.gap + weight / gap) : gap;
  record.longest_idle = 0;
  record.looked_up = false;
}

bool ReuseModel::advance(double traffic) { return (now_ += traffic) >= learned_at_ + kLearnEvery; }

void ReuseModel::count_waiting(const ReuseRecord& record, double size) {
  counts_[class_of(record)].waiting[bin(idle(record), kAges)] += size * (now_ - learned_at_);
}

void ReuseModel::learn() {
  float kept = std::exp((learned_at_ - now_) / kMemory);
  learned_at_ = now_;
  // Counts that have faded to nothing would be denormal numbers, which are slow.
  auto fade = [&](float count) { return count > 1e-20f ? count * kept : 0; };
  for (Counts& counts : counts_) {
    for (ByAge* each : {&counts.hits, &counts.waiting}) std::transform(each->begin(), each->end(), each->begin(), fade);
  }
  has_densities_.reset();
}

ReuseModel::Counts ReuseModel::evidence(int of_class) const {
  static const Counts kPrior = prior();
  Counts sum = kPrior;
  int level = std::min(of_class / kGaps, kLevels - 1), gap = of_class % kGaps;
  for (float& hits : sum.hits) hits *= 1 + level;
  if (of_class == kLookedUp) {
    sum.add(counts_[kLookedUp], 1);
    return sum;
  }
  for (int other = 0; other < kLookedUp; ++other) {
    int steps = std::abs(other % kGaps - gap);
    bool is_near = !steps || (steps <= kFurthestGap && gap && other % kGaps);
    float share = is_near ? std::pow(kGapShare, steps) : 0;
    share = other / kGaps == level ? std::max(share, kLeastShare) : share * kLevelShare;
    if (share) sum.add(counts_[other], share);
  }
  return sum;
}

// The younger a chunk, the likelier a hit. So with no evidence the order is LRU's, but for the levels.
ReuseModel::Counts ReuseModel::prior() {
  Counts counts;
  float start = 0;
  for (int age = 0; age < kAges; ++age) {
    float end = std::exp2(kFirstOctave + (age + 1.0f) * kOctaves / kAges);
    counts.waiting[age] = kPriorWaiting * (end - start) / (1 + end);
    counts.hits[age] = kPriorHits * counts.waiting[age] / (1 + end);
    start = end;
  }
  return counts;
}

void ReuseModel::Counts::add(const Counts& other, float share) {
  for (int age = 0; age < kAges; ++age) {
    hits[age] += share * other.hits[age];
    waiting[age] += share * other.waiting[age];
  }
}

// Goes from old to young. An age is joined with the stretches after it for as long as they raise its ratio.
ReuseModel::ByAge ReuseModel::Counts::densities() const {
  ByAge best, stretch_hits, stretch_waiting;
  for (int age = kAges - 1, stretches = 0; age >= 0; --age) {
    float hit = hits[age], waited = waiting[age];
    while (stretches && stretch_hits[stretches - 1] * waited >= hit * stretch_waiting[stretches - 1]) {
      hit += stretch_hits[--stretches];
      waited += stretch_waiting[stretches];
    }
    stretch_hits[stretches] = hit;
    stretch_waiting[stretches++] = waited;
    best[age] = hit / waited;
  }
  return best;
}

}  // namespace kvpool
