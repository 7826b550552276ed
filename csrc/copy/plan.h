// Strided copies between a KV cache and objects. kvpool/layout.py defines where each byte goes.
//
// A Plan never changes once built, so any threads may use it at once. A transfer starts its own helper threads
// and joins them before it returns.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "finite.h"
#include "move.h"

namespace kvpool {

constexpr int64_t kSkip = -1;

struct Region {
    uint8_t* base;
    std::array<int64_t, 5> shape;    // blocks, pages, shards, rows, width
    std::array<int64_t, 4> strides;  // bytes, for all but the width
    int64_t offset, pitch;
};

struct Transfer {
    bool to_cache;
    std::vector<int64_t> blocks;   // [chunks, blocks per object], or kSkip
    std::vector<int64_t> offsets;  // [chunks, shards]; those below zero are left out
    uint8_t* arena;
    int64_t arena_bytes;
    int64_t first_layer, stop_layer;
    int threads;  // helpers start only while fewer threads than this are copying in the whole process
    Stores stores;
    std::map<int64_t, FloatType> scanned = {};  // by layer, those to scan for NaN and infinity as they are copied
};

class Plan {
public:
    // Both throw std::invalid_argument, before any byte has moved, for whatever would reach out of bounds.
    Plan(const std::vector<std::vector<Region>>& layers, int64_t blocks_per_object);
    // Returns the chunks in which a scanned layer has a value that is not finite.
    std::vector<int64_t> run(const Transfer& transfer) const;

    int64_t blocks_per_object() const { return blocks_per_object_; }
    int64_t shards() const { return shards_; }
    int64_t object_bytes() const { return object_bytes_; }

private:
    struct Walk {
        uint8_t* base;
        int64_t block_stride, offset;
        size_t pattern;  // in `patterns_`
    };
    struct Layer {
        int64_t offset, block_bytes;
        std::vector<Walk> walks;
    };

    void check(const Transfer& transfer) const;
    void list_tiles(const Transfer& transfer, int64_t chunk, const Layer& layer, std::vector<Tile>& tiles) const;

    std::vector<Pattern> patterns_;
    std::vector<Layer> layers_;
    int64_t blocks_per_object_, num_blocks_, shards_, object_bytes_ = 0;
};

}  // namespace kvpool
