#include "move.h"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvpool {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kLookAhead = 8192;

// Reads ahead of the copy, from one run into the next, where the processor's own prefetcher cannot guess.
class Scout {
public:
    explicit Scout(const std::vector<Run>& runs) : next_(runs.data()), last_(next_ + runs.size()) {
        for (size_t done = 0; done < kLookAhead; done += kLine) step();
    }

    void step() {
        if (left_ <= 0) {
            if (next_ == last_) return;
            at_ = reinterpret_cast<uintptr_t>(next_->from);
            left_ = static_cast<ptrdiff_t>(next_++->size);
        }
        __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);
        at_ += kLine;
        left_ -= kLine;
    }

private:
    const Run *next_, *last_;
    uintptr_t at_ = 0;
    ptrdiff_t left_ = 0;
};

// `Line::copy` writes one whole, aligned cache line.
template <class Line>
[[gnu::always_inline]] inline void move_lines(const std::vector<Run>& runs) {
    Scout scout(runs);
    for (auto [from, to, size] : runs) {
        if (size_t head = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine)) {
            std::memcpy(to, from, head);
            from += head, to += head, size -= head;
        }
        for (; size >= kLine; from += kLine, to += kLine, size -= kLine) {
            scout.step();
            Line::copy(from, to);
        }
        if (size) {
            scout.step();
            std::memcpy(to, from, size);
        }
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

[[gnu::target("avx2"), gnu::flatten]] void move_avx2(const std::vector<Run>& runs) { move_lines<Avx2>(runs); }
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

void move(const std::vector<Run>& runs, [[maybe_unused]] Stores stores) {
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
