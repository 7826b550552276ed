// Looks for NaN and infinity in objects that lie in host memory.
#pragma once

#include <cstdint>
#include <vector>

namespace kvpool {

// Floating-point values at one place in each object. A value is not finite if `(bits & mask) == pattern`.
struct FloatSpan {
    int64_t offset, size;  // in bytes
    int value_bytes;       // 1, 2 or 4
    uint32_t mask, pattern;
};

// Returns the indices of the objects with a value that is not finite. Objects that start below zero are left out.
// Throws std::invalid_argument if a span is malformed or reaches outside the arena.
std::vector<int64_t> find_non_finite(const uint8_t* arena, int64_t arena_bytes, const std::vector<int64_t>& objects,
                                     const std::vector<FloatSpan>& spans);

}  // namespace kvpool
