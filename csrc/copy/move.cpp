#include "move.h"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvpool {
namespace {

// One core is limited by how many cache misses it can have outstanding. The hardware prefetcher adds to that
// number for each page that is being read, so the runs are walked in several strands at once. A scout reads
// ahead of each strand, from one run into the next, where the hardware cannot guess.
constexpr size_t kLine = 64;
constexpr size_t kStrands = 4;
constexpr size_t kTurnBytes = 512;
constexpr size_t kBytesAhead = 1024;

// A place in a list of runs.
class Cursor {
public:
    Cursor() = default;
    Cursor(const Run* run, size_t skipped) {
        for (; skipped >= run->size; ++run) skipped -= run->size;
        run_ = run, rest_ = *run;
        take(skipped);
    }

    // How many bytes follow in one piece. The list must not have ended.
    size_t contiguous() {
        if (!rest_.size) rest_ = *++run_;
        return rest_.size;
    }

    Run take(size_t size) {
        const Run taken{rest_.from, rest_.to, size};
        rest_ = {rest_.from + size, rest_.to + size, rest_.size - size};
        return taken;
    }

private:
    const Run* run_;
    Run rest_;
};

// Copies the ends of runs that fill no whole line of the target, drops them from the list, and sums the rest.
size_t trim_to_lines(std::vector<Run>& runs) {
    size_t bytes = 0, kept = 0;
    for (auto [from, to, size] : runs) {
        const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
        const size_t tail = (size - head) % kLine, body = size - head - tail;
        if (head) std::memcpy(to, from, head);
        if (tail) std::memcpy(to + head + body, from + head + body, tail);
        if (body) runs[kept++] = {from + head, to + head, body};
        bytes += body;
    }
    runs.resize(kept);
    return bytes;
}

// `Line::copy` writes one whole, aligned cache line.
template <class Line>
[[gnu::always_inline]] inline void advance(Cursor& strand, Cursor& scout, size_t bytes) {
    while (bytes) {
        const size_t size = std::min({bytes, strand.contiguous(), scout.contiguous()});
        const Run piece = strand.take(size), ahead = scout.take(size);
        for (size_t at = 0; at < size; at += kLine) {
            __builtin_prefetch(ahead.from + at);
            Line::copy(piece.from + at, piece.to + at);
        }
        bytes -= size;
    }
}

template <class Line>
[[gnu::always_inline]] inline void move_lines(std::vector<Run>& runs) {
    const size_t bytes = trim_to_lines(runs);
    if (!bytes) return;
    // The last bytes are left out of the strands, so that no scout leaves the list.
    const size_t turns = bytes > kBytesAhead ? (bytes - kBytesAhead) / (kStrands * kTurnBytes) : 0;
    const size_t per_strand = turns * kTurnBytes;
    Cursor strands[kStrands], scouts[kStrands];
    for (size_t i = 0; turns && i < kStrands; ++i) {
        strands[i] = Cursor(runs.data(), i * per_strand);
        scouts[i] = Cursor(runs.data(), i * per_strand + kBytesAhead);
    }
    for (size_t turn = 0; turn < turns; ++turn)
        for (size_t i = 0; i < kStrands; ++i) advance<Line>(strands[i], scouts[i], kTurnBytes);
    Cursor rest(runs.data(), kStrands * per_strand), beside = rest;
    advance<Line>(rest, beside, bytes - kStrands * per_strand);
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

[[gnu::target("avx2"), gnu::flatten]] void move_avx2(std::vector<Run>& runs) { move_lines<Avx2>(runs); }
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

void move(std::vector<Run>& runs, [[maybe_unused]] Stores stores) {
#if defined(__x86_64__)
    if (stores != Stores::portable) {
        stores == Stores::avx2 ? move_avx2(runs) : move_lines<Sse2>(runs);
        _mm_sfence();
        return;
    }
#endif
    move_lines<Portable>(runs);
}

}  // namespace kvpool
