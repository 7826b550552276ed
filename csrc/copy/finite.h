// Looks for NaN and infinity in objects and pages that lie in host memory.
#pragma once

#include <cstdint>
#include <vector>

#include "move.h"

namespace kvpool {

// A floating-point type. A value is not finite if `(bits & mask) == pattern`.
struct FloatType {
    int value_bytes;  // 1, 2 or 4
    uint32_t mask, pattern;
};

// Values of one type at one place in each object.
struct FloatSpan {
    int64_t offset, size;  // in bytes
    FloatType type;
};

// Throws std::invalid_argument if the type has a size that cannot be scanned.
void check_type(const FloatType& type);

// Returns the indices of the objects with a value that is not finite. Objects that start below zero are left out.
// Throws std::invalid_argument if a span is malformed or reaches outside the arena.
std::vector<int64_t> find_non_finite(const uint8_t* arena, int64_t arena_bytes, const std::vector<int64_t>& objects,
                                     const std::vector<FloatSpan>& spans);

// Returns whether a tile's page has a value that is not finite. It prefetches nothing, since it is for a page that
// has just been copied.
bool page_has_non_finite(const Tile& tile, const FloatType& type);

}  // namespace kvpool
