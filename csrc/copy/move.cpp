#include "move.h"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvpool {
namespace {

// One core is limited by how many cache misses it can have outstanding. The hardware prefetcher adds to that
// number for each stream that is being read, so several tiles are copied in step, each by a strand. Software
// prefetches run ahead of each strand, from one page into the next, which the hardware cannot predict.
constexpr size_t kLine = 64;
constexpr size_t kStrands = 4;
constexpr size_t kBytesAhead = 1024;

// `Line::copy` writes one whole, aligned cache line.
template <class Line>
[[gnu::always_inline]] inline void copy(const uint8_t* from, uint8_t* to, size_t size, const uint8_t* ahead) {
    size_t at = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
    if (at) std::memcpy(to, from, at);
    for (; at + kLine <= size; at += kLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(ahead) + at));
        Line::copy(from + at, to + at);
    }
    if (at < size) std::memcpy(to + at, from + at, size - at);
}

// Returns null if that shard's object is left out.
inline uint8_t* in_object(const Tile& tile, const Piece& piece) {
    const int64_t object = tile.objects[piece.shard];
    return object < 0 ? nullptr : tile.place + object + piece.in_object;
}

// Copies `count` tiles of one pattern. Each is followed by the tile `count` further on, if that is before `end`.
template <class Line, bool kToCache>
[[gnu::always_inline]] inline void move_strands(const Tile* tiles, size_t count, const Tile* end) {
    const Pattern* const pattern = tiles->pattern;
    const Piece* const pieces = pattern->pieces.data();
    const size_t total = pattern->pieces.size(), lead = std::min(total, kBytesAhead / pieces[0].size);
    for (size_t index = 0; index < total; ++index) {
        const bool onward = index + lead >= total;
        const Piece piece = pieces[index], later = pieces[index + lead - onward * total];
        for (const Tile* tile = tiles; tile < tiles + count; ++tile) {
            uint8_t* const host = in_object(*tile, piece);
            if (!host) continue;
            const bool followed = onward && count < size_t(end - tile) && tile[count].pattern == pattern;
            const Tile& scouted = tile[followed * count];
            if (kToCache)
                copy<Line>(host, tile->page + piece.in_page, piece.size, in_object(scouted, later));
            else
                copy<Line>(tile->page + piece.in_page, host, piece.size, scouted.page + later.in_page);
        }
    }
}

template <class Line>
[[gnu::always_inline]] inline void move_lines(const std::vector<Tile>& tiles, bool to_cache) {
    const Tile* const end = tiles.data() + tiles.size();
    for (const Tile* first = tiles.data(); first < end;) {
        // The objects that one page is filled from are streams already, and more of them only slow each other.
        const size_t most = kStrands / (to_cache ? first->pattern->objects_at_once : 1);
        size_t count = 1;
        while (count < most && first + count < end && first[count].pattern == first->pattern) ++count;
        to_cache ? move_strands<Line, true>(first, count, end) : move_strands<Line, false>(first, count, end);
        first += count;
    }
}

struct Portable {
    static void copy(const uint8_t* from, uint8_t* to) { std::memcpy(to, from, kLine); }
};

#if defined(__x86_64__)
struct Sse2 {
    static void copy(const uint8_t* from, uint8_t* to) {
        auto* source = reinterpret_cast<const __m128i_u*>(from);
        auto* target = reinterpret_cast<__m128i*>(to);
        for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
};

struct Avx2 {
    [[gnu::target("avx2")]] static void copy(const uint8_t* from, uint8_t* to) {
        auto* source = reinterpret_cast<const __m256i_u*>(from);
        auto* target = reinterpret_cast<__m256i*>(to);
        for (int i = 0; i < 2; ++i) _mm256_stream_si256(target + i, _mm256_loadu_si256(source + i));
    }
};

[[gnu::target("avx2"), gnu::flatten]] void move_avx2(const std::vector<Tile>& tiles, bool to_cache) {
    move_lines<Avx2>(tiles, to_cache);
}
#endif

}  // namespace

const std::vector<Stores>& available_stores() {
    static const std::vector<Stores> available = [] {
        std::vector<Stores> kinds{Stores::portable};
#if defined(__x86_64__)
        kinds.push_back(Stores::sse2);
        if (__builtin_cpu_supports("avx2")) kinds.push_back(Stores::avx2);
#endif
        return kinds;
    }();
    return available;
}

void move(const std::vector<Tile>& tiles, bool to_cache, [[maybe_unused]] Stores stores) {
#if defined(__x86_64__)
    if (stores != Stores::portable) {
        stores == Stores::avx2 ? move_avx2(tiles, to_cache) : move_lines<Sse2>(tiles, to_cache);
        _mm_sfence();
        return;
    }
#endif
    move_lines<Portable>(tiles, to_cache);
}

}  // namespace kvpool
