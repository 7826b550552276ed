// Copies between pages of a cache and objects, as fast as this processor can.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvpool {

constexpr int64_t kPieceBytes = 512;

// Bytes that are contiguous both in a page and in one shard's object.
struct Piece {
    int64_t in_page, in_object;
    int32_t shard, size;
};

// How pages of one shape are cut, in their memory order, into pieces of at most kPieceBytes.
struct Pattern {
    std::vector<Piece> pieces;
    size_t objects_at_once;  // how many objects the pieces alternate between
};

// One page, and its place in its shards' objects.
struct Tile {
    const Pattern* pattern;
    uint8_t* page;
    uint8_t* place;          // in an object that starts the arena
    const int64_t* objects;  // where each shard's object starts; those below zero are left out
};

enum class Stores {
    portable,  // ordinary stores, on any processor
    sse2,      // non-temporal stores, which skip both the caches and the read before each write
    avx2,
};

// Returns the kinds that this processor has, slowest first.
const std::vector<Stores>& available_stores();

// Copies the tiles, of which no two targets may overlap.
// On return, the bytes are ordered like this thread's other stores.
void move(const std::vector<Tile>& tiles, bool to_cache, Stores stores);

}  // namespace kvpool
