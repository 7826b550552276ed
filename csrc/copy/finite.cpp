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
constexpr int64_t kStepBytes = 256;

// The loop has no branch, so that the compiler vectorises it.
template <class Value>
[[gnu::always_inline]] inline bool any_matches(const uint8_t* bytes, int64_t size, const FloatSpan& span) {
    const auto mask = static_cast<Value>(span.mask), pattern = static_cast<Value>(span.pattern);
    Value found = 0;
    for (int64_t at = 0; at < size; at += sizeof(Value)) {
        Value value;
        std::memcpy(&value, bytes + at, sizeof(Value));
        found |= (value & mask) == pattern ? Value(~0) : Value(0);
    }
    return found;
}

// Marks those of `count` objects in which the span holds a value that is not finite.
template <class Value>
void scan(const uint8_t* const* objects, size_t count, const FloatSpan& span, uint8_t* marks) {
    for (int64_t at = 0; at < span.size; at += kStepBytes) {
        const int64_t size = std::min(kStepBytes, span.size - at);
        for (size_t index = 0; index < count; ++index) {
            const uint8_t* const bytes = objects[index] + span.offset + at;
            for (int64_t line = 0; line < kStepBytes; line += kLine)
                __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(bytes) + kStepBytes + line));
            marks[index] |= size == kStepBytes ? any_matches<Value>(bytes, kStepBytes, span)
                                               : any_matches<Value>(bytes, size, span);
        }
    }
}

void check(const FloatSpan& span, int64_t last_object, int64_t arena_bytes) {
    if (span.value_bytes != 1 && span.value_bytes != 2 && span.value_bytes != 4)
        throw std::invalid_argument("A value must have 1, 2 or 4 bytes.");
    if (span.offset < 0 || span.size < 0 || span.size % span.value_bytes)
        throw std::invalid_argument("A span must hold whole values.");
    if (last_object > arena_bytes || span.offset > arena_bytes - last_object ||
        span.size > arena_bytes - last_object - span.offset)
        throw std::invalid_argument("A span reaches past the end of its arena.");
}

}  // namespace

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
        for (const FloatSpan& span : spans) {
            if (span.value_bytes == 1) scan<uint8_t>(starts, count, span, marks);
            if (span.value_bytes == 2) scan<uint16_t>(starts, count, span, marks);
            if (span.value_bytes == 4) scan<uint32_t>(starts, count, span, marks);
        }
        for (size_t index = 0; index < count; ++index)
            if (marks[index]) found.push_back(present[first + index]);
    }
    return found;
}

}  // namespace kvpool
