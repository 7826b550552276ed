// Copies a list of byte runs as fast as this processor can.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvpool {

struct Run {
    const uint8_t* from;
    uint8_t* to;
    size_t size;
};

enum class Stores {
    portable,  // ordinary stores, on any processor
    sse2,      // non-temporal stores, which skip both the caches and the read before each write
    avx2,
};

// The kinds that this processor has, slowest first.
const std::vector<Stores>& available_stores();

// Uses the list up. No two runs may overlap. On return, the bytes are ordered like this thread's other stores.
void move(std::vector<Run>& runs, Stores stores);

}  // namespace kvpool
