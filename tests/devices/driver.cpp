// Drives the copy engine without Python, for sanitizers and emulators: random plans against a byte-by-byte
// copy, from several threads at once, and then input that must be refused.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>

#include "plan.h"

using namespace kvpool;
using Bytes = std::vector<uint8_t>;

static void expect(bool condition, const char* what) {
    if (condition) return;
    std::fprintf(stderr, "wrong: %s\n", what);
    std::exit(1);
}

// Every buffer is exactly as large as it must be, so that AddressSanitizer sees the first stray byte.
static void random_transfer(unsigned seed, bool large) {
    std::mt19937 random(seed);
    auto upto = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
    auto noise = [&](int64_t size) {
        Bytes bytes(size);
        std::generate(bytes.begin(), bytes.end(), [x = random()]() mutable { return (x = x * 69069 + 1) >> 16; });
        return bytes;
    };
    const int64_t chunks = large ? 16 : upto(4), shards = large ? 4 : upto(3), columns = large ? 1 : upto(3);
    const int64_t num_layers = large ? 2 : upto(3);
    std::vector<Bytes> caches;
    std::vector<std::vector<Region>> layers(num_layers);
    for (auto& layer : layers) {
        const int64_t pages = large ? 1 : upto(2), rows = large ? 64 : upto(4), width = large ? 512 : upto(300);
        const int64_t sides = large ? 1 : upto(2);
        for (int64_t side = 0; side < sides; ++side) {
            Region region{nullptr, {chunks * columns, pages, shards, rows, width}, {}, side * width, sides * width};
            std::array<int, 4> order{0, 1, 2, 3};
            std::shuffle(order.begin(), order.end(), random);
            int64_t reach = width;
            for (int axis : order) {
                region.strides[axis] = reach + (random() % 4 ? 0 : upto(70));
                reach += region.strides[axis] * (region.shape[axis] - 1);
            }
            region.base = caches.emplace_back(noise(reach)).data();
            layer.push_back(region);
        }
    }
    const Plan plan(layers, columns);
    Bytes arena = noise(chunks * shards * plan.object_bytes());
    const auto& stores = available_stores();
    Transfer transfer{seed % 2 == 0, std::vector<int64_t>(chunks * columns), {}, arena.data(),
                      static_cast<int64_t>(arena.size()), large ? 0 : upto(num_layers) - 1, num_layers, 8,
                      stores[seed / 2 % stores.size()]};
    std::iota(transfer.blocks.begin(), transfer.blocks.end(), 0);
    for (int64_t object = 0; object < chunks * shards; ++object) transfer.offsets.push_back(object * plan.object_bytes());
    for (auto* table : {&transfer.blocks, &transfer.offsets}) {
        std::shuffle(table->begin(), table->end(), random);
        if (random() % 2) table->back() = kSkip;
    }

    std::vector<Bytes> wanted_caches = caches;
    Bytes wanted_arena = arena;
    int64_t layer_offset = 0, index = 0;
    for (int64_t layer = 0; layer < num_layers; ++layer) {
        const auto [blocks, pages, _, rows, width] = layers[layer][0].shape;
        const int64_t block_bytes = pages * rows * layers[layer][0].pitch;
        for (const Region& region : layers[layer]) {
            uint8_t* cache = wanted_caches[index++].data();
            for (int64_t i = 0; layer >= transfer.first_layer && i < blocks * shards * pages * rows; ++i) {
                const int64_t row = i % (pages * rows), shard = i / (pages * rows) % shards;
                const int64_t place = i / (pages * rows * shards), block = transfer.blocks[place];
                const int64_t object = transfer.offsets[place / columns * shards + shard];
                if (block == kSkip || object < 0) continue;
                uint8_t* near = cache + block * region.strides[0] + row / rows * region.strides[1] +
                                shard * region.strides[2] + row % rows * region.strides[3];
                uint8_t* far = &wanted_arena[object + layer_offset + place % columns * block_bytes + region.offset +
                                             row * region.pitch];
                transfer.to_cache ? std::copy_n(far, width, near) : std::copy_n(near, width, far);
            }
        }
        layer_offset += columns * block_bytes;
    }
    plan.run(transfer);
    expect(caches == wanted_caches && arena == wanted_arena, "bytes differ");
}

template <class Change>
static void refuses(const char* what, Change change) {
    Bytes cache(128), arena(64);
    Region region{cache.data(), {2, 1, 1, 1, 64}, {64, 0, 0, 0}, 0, 64};
    Transfer transfer{true, {1}, {0}, arena.data(), 64, 0, 1, 1, Stores::portable};
    Plan({{region}}, 1).run(transfer);
    change(region, transfer);
    try {
        Plan({{region}}, 1).run(transfer);
    } catch (const std::invalid_argument&) {
        return;
    }
    expect(false, what);
}

int main() {
    std::vector<std::thread> threads;
    for (unsigned thread = 0; thread < 3; ++thread)
        threads.emplace_back([thread] {
            for (unsigned seed = 100 * thread; seed < 100 * (thread + 1); ++seed) random_transfer(seed, seed % 100 < 2);
        });
    for (auto& thread : threads) thread.join();

    for (int64_t far : {int64_t{2}, int64_t{-2}, INT64_MAX, INT64_MIN}) {
        refuses("a block outside the cache", [=](auto&, auto& t) { t.blocks = {far}; });
        refuses("a layer outside the section", [=](auto&, auto& t) { t.stop_layer = far; });
        refuses("a region outside its object", [=](auto& r, auto&) { r.offset = far; });
        refuses("rows that overlap or are too far apart", [=](auto& r, auto&) { r.pitch = far; });
        refuses("a region too large for the arena", [=](auto& r, auto&) { r.shape[3] = far; });
    }
    refuses("an object over the arena's end", [](auto&, auto& t) { t.offsets = {1}; });
    refuses("an object far outside the arena", [](auto&, auto& t) { t.offsets = {INT64_MAX}; });
    refuses("too few blocks", [](auto&, auto& t) { t.blocks = {}; });
    refuses("too few objects", [](auto&, auto& t) { t.offsets = {}; });
    std::printf("ok, with %zu kinds of store\n", available_stores().size());
}
