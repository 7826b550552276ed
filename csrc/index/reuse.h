// Learns from the traffic how many hits a chunk can still be expected to give for the room that it takes.
//
// Chunks fall into classes, by how often and how soon they were reused. For each class and each idle age, the
// model counts the bytes that were reused at that age, and the bytes that waited through it. Evicted chunks count
// too, so what it learns does not depend on what was kept. A chunk's hit density is the best ratio of the two
// sums, from its age up to any later one.
//
// The clock is the traffic itself: one unit for each capacity's worth of bytes that is loaded or saved.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <vector>

namespace kvpool {

// What the model knows of one chunk.
struct ReuseRecord {
  double used_at = 0;
  float gap = 0;           // the usual time from one reuse to the next; 0 if unknown
  float longest_idle = 0;  // since the last reuse. A pool must keep the chunk that long to get the next.
  uint8_t longest_class = 0;
  uint8_t reuses = 0;
  bool looked_up = false;  // since the last reuse: a load will follow, or an engine has it in its own cache
};

class ReuseModel {
 public:
  ReuseRecord new_record() const { return {now_}; }
  double idle(const ReuseRecord& record) const { return now_ - record.used_at; }
  float density(const ReuseRecord& record);

  // Ends a chunk's idle time.
  void touch(ReuseRecord& record) const;
  // Here and below, sizes are in capacities.
  void count_reuse(ReuseRecord& record, double size);

  // Moves the clock. If it returns true, the caller passes all chunks or a sample to `count_waiting`, and
  // then calls `learn`.
  bool advance(double traffic);
  void count_waiting(const ReuseRecord& record, double size);
  void learn();

 private:
  // Ages and gaps are told apart from 2^-5 to 2^5 units, which is as long as counts are remembered.
  static constexpr int kFirstOctave = -5, kOctaves = 10;
  static constexpr int kAges = 4 * kOctaves, kGaps = 2 * kOctaves + 1, kLevels = 4;  // a level is a count of reuses
  static constexpr int kLookedUp = kLevels * kGaps, kClasses = kLookedUp + 1;

  using ByAge = std::array<float, kAges>;
  struct Counts {
    ByAge hits = {}, waiting = {};

    void add(const Counts& other, float share);
    ByAge densities() const;
  };

  static int bin(double time, int bins);
  static int class_of(const ReuseRecord& record);
  static Counts prior();
  Counts evidence(int of_class) const;

  std::vector<Counts> counts_ = std::vector<Counts>(kClasses);
  std::vector<ByAge> densities_ = std::vector<ByAge>(kClasses);
  std::bitset<kClasses> has_densities_;  // each is worked out at its first use after `learn`
  double now_ = 0, learned_at_ = 0;
};

}  // namespace kvpool
