#include "finite.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace kvpool {
namespace {

constexpr int64_t kLine = 64;
// The bytes come from main memory, which serves several streams faster than one. So this many objects are
// read in step.
constexpr size_t kStreams = 8;
constexpr int64_t kStepBytes = 512;

// The loop has no branch, so that the compiler vectorises it.
template <class Value>
[[gnu::always_inline]] inline bool any_matches_as(const uint8_t* bytes, int64_t size, const FloatType& type) {
    const auto mask = static_cast<Value>(type.mask), pattern = static_cast<Value>(type.pattern);
    Value found = 0;
    for (int64_t index = 0; index < size / int64_t{sizeof(Value)}; ++index) {
        Value value;
        std::memcpy(&value, bytes + index * sizeof(Value), sizeof(Value));
        found |= (value & mask) == pattern ? Value(~0) : Value(0);
    }
    return found;
}

[[gnu::always_inline]] inline bool any_matches(const uint8_t* bytes, int64_t size, const FloatType& type) {
    if (type.value_bytes == 1) return any_matches_as<uint8_t>(bytes, size, type);
    if (type.value_bytes == 2) return any_matches_as<uint16_t>(bytes, size, type);
    return any_matches_as<uint32_t>(bytes, size, type);
}

#if defined(__x86_64__)
// The same loop in wider vectors, which is nearly twice as fast.
[[gnu::target("avx2")]] bool any_matches_avx2(const uint8_t* bytes, int64_t size, const FloatType& type) {
    return any_matches(bytes, size, type);
}
#endif

bool has_non_finite(const uint8_t* bytes, int64_t size, const FloatType& type) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) return any_matches_avx2(bytes, size, type);
#endif
    return any_matches(bytes, size, type);
}

// Marks those of `count` objects in which the span holds a value that is not finite.
void scan(const uint8_t* const* objects, size_t count, const FloatSpan& span, uint8_t* marks) {
    for (int64_t at = 0; at < span.size; at += kStepBytes)
        for (size_t index = 0; index < count; ++index) {
            const uint8_t* const bytes = objects[index] + span.offset + at;
            for (int64_t line = 0; line < kStepBytes; line += kLine)
                __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(bytes) + kStepBytes + line));
            marks[index] |= has_non_finite(bytes, std::min(kStepBytes, span.size - at), span.type);
        }
}

void check(const FloatSpan& span, int64_t last_object, int64_t arena_bytes) {
    check_type(span.type);
    if (span.offset < 0 || span.size < 0 || span.size % span.type.value_bytes)
        throw std::invalid_argument("A span must hold whole values.");
    if (last_object > arena_bytes || span.offset > arena_bytes - last_object ||
        span.size > arena_bytes - last_object - span.offset)
        throw std::invalid_argument("A span reaches past the end of its arena.");
}

}  // namespace

void check_type(const FloatType& type) {
    if (type.value_bytes != 1 && type.value_bytes != 2 && type.value_bytes != 4)
        throw std::invalid_argument("A value must have 1, 2 or 4 bytes.");
}

std::vector<int64_t> find_non_finite(const uint8_t* arena, int64_t arena_bytes, const std::vector<int64_t>& objects,
                                     const std::vector<FloatSpan>& spans) {
    std::vector<int64_t> present, found;
    for (size_t index = 0; index < objects.size(); ++index)
        if (objects[index] >= 0) present.push_back(index);
    if (present.empty()) return found;
    for (const FloatSpan& span : spans) check(span, *std::max_element(objects.begin(), objects.end()), arena_bytes);

    for (size_t first = 0; first < present.size(); first += kStreams) {
        const size_t count = std::min(kStreams, present.size() - first);
        const uint8_t* starts[kStreams];
        uint8_t marks[kStreams] = {};
        for (size_t index = 0; index < count; ++index) starts[index] = arena + objects[present[first + index]];
        for (const FloatSpan& span : spans) scan(starts, count, span, marks);
        for (size_t index = 0; index < count; ++index)
            if (marks[index]) found.push_back(present[first + index]);
    }
    return found;
}

bool page_has_non_finite(const Tile& tile, const FloatType& type) {
    // Pieces come in memory order, so neighbours are scanned as one run.
    int64_t start = 0, end = 0;
    for (const Piece& piece : tile.pattern->pieces) {
        if (piece.in_page != end) {
            if (has_non_finite(tile.page + start, end - start, type)) return true;
            start = piece.in_page;
        }
        end = piece.in_page + piece.size;
    }
    return has_non_finite(tile.page + start, end - start, type);
}

}  // namespace kvpool
