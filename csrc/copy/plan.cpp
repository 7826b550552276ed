#include "plan.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <future>
#include <map>
#include <stdexcept>
#include <system_error>
#include <tuple>

namespace kvpool {
namespace {

constexpr int64_t kTaskBytes = 2 << 20;        // what a thread takes at a time
constexpr int64_t kBytesPerThread = 2 << 20;   // less does not repay starting a thread
constexpr int64_t kMaxObjectBytes = 1LL << 40;  // keeps all sums of offsets far from overflow

void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

int64_t times(int64_t a, int64_t b) {
    int64_t product;
    require(!__builtin_mul_overflow(a, b, &product) && product <= kMaxObjectBytes, "An object is over 1 TiB.");
    return product;
}

Pattern pattern_of(const Region& region) {
    struct Axis {
        int64_t extent, in_page, in_object, shard;
    };
    auto [blocks, pages, shards, rows, width] = region.shape;
    Axis page{pages, region.strides[1], rows * region.pitch, 0}, row{rows, region.strides[3], region.pitch, 0};
    for (Axis* axis : {&row, &page}) {
        if (axis->in_page == width && axis->in_object == width) {
            width *= axis->extent;
            axis->extent = 1;
        }
    }
    std::array<Axis, 3> axes{page, Axis{shards, region.strides[2], 0, 1}, row};
    auto rank = [](const Axis& axis) { return axis.extent == 1 ? INT64_MAX : axis.in_page; };
    std::sort(axes.begin(), axes.end(), [&](auto& a, auto& b) { return rank(a) > rank(b); });
    const Axis a = axes[0], b = axes[1], c = axes[2];
    Pattern pattern{{}, static_cast<size_t>(c.shard && width <= 2 * kPieceBytes ? shards : 1)};
    for (int64_t i = 0; i < a.extent; ++i)
        for (int64_t j = 0; j < b.extent; ++j)
            for (int64_t k = 0; k < c.extent; ++k) {
                auto along = [&](int64_t Axis::*stride) { return i * a.*stride + j * b.*stride + k * c.*stride; };
                for (int64_t at = 0; at < width; at += kPieceBytes)
                    pattern.pieces.push_back({along(&Axis::in_page) + at, along(&Axis::in_object) + at,
                                              static_cast<int32_t>(along(&Axis::shard)),
                                              static_cast<int32_t>(std::min(kPieceBytes, width - at))});
            }
    return pattern;
}

std::atomic<int> copying{0};

// Runs `work` on this thread and on up to `helpers` more, while fewer than `limit` threads are copying.
template <class Work>
void in_parallel(int64_t helpers, int limit, const Work& work) {
    struct Seats {
        int taken = 0;
        void take() { ++taken, ++copying; }
        ~Seats() { copying -= taken; }
    } seats;
    seats.take();
    std::vector<std::future<void>> started;  // each waits for its thread when destroyed
    try {
        for (; helpers > 0 && copying < limit; --helpers) {
            seats.take();
            started.push_back(std::async(std::launch::async, work));
        }
    } catch (const std::system_error&) {
        // The system has no thread to spare: those that did start do all the work.
    }
    work();
    for (auto& helper : started) helper.get();
}

}  // namespace

Plan::Plan(const std::vector<std::vector<Region>>& layers, int64_t blocks_per_object)
    : blocks_per_object_(blocks_per_object) {
    require(blocks_per_object > 0, "An object needs at least one block.");
    require(!layers.empty() && !layers[0].empty(), "A section needs at least one region.");
    num_blocks_ = layers[0][0].shape[0];
    shards_ = layers[0][0].shape[2];
    std::map<std::tuple<decltype(Region::shape), decltype(Region::strides), int64_t>, size_t> numbers;
    for (const auto& regions : layers) {
        require(!regions.empty(), "A layer needs at least one region.");
        Layer layer{object_bytes_, 0, {}};
        for (const Region& region : regions) {
            auto [blocks, pages, shards, rows, width] = region.shape;
            require(std::min({blocks, pages, shards, rows, width}) > 0, "A region is empty.");
            require(blocks == num_blocks_ && shards == shards_, "Regions differ in their blocks or shards.");
            layer.block_bytes += times(times(pages, rows), width);
        }
        for (const Region& region : regions) {
            auto [blocks, pages, shards, rows, width] = region.shape;
            require(region.offset >= 0 && region.pitch >= width && region.pitch <= layer.block_bytes &&
                        region.offset <= layer.block_bytes - width - times(pages * rows - 1, region.pitch),
                    "A region reaches outside its layer's part of the object.");
            const auto [known, added] = numbers.try_emplace({region.shape, region.strides, region.pitch}, numbers.size());
            if (added) patterns_.push_back(pattern_of(region));
            layer.walks.push_back({region.base, region.strides[0], region.offset, known->second});
        }
        object_bytes_ = times(1, object_bytes_ + times(layer.block_bytes, blocks_per_object));
        layers_.push_back(std::move(layer));
    }
}

void Plan::check(const Transfer& transfer) const {
    const int64_t blocks = transfer.blocks.size(), objects = transfer.offsets.size();
    require(blocks % blocks_per_object_ == 0 && objects == blocks / blocks_per_object_ * shards_,
            "The blocks and the objects do not make up the same whole chunks.");
    require(0 <= transfer.first_layer && transfer.first_layer <= transfer.stop_layer &&
                transfer.stop_layer <= static_cast<int64_t>(layers_.size()),
            "The layers are not within the section.");
    for (int64_t block : transfer.blocks)
        require(kSkip <= block && block < num_blocks_, "A block id is outside the cache.");
    for (int64_t offset : transfer.offsets)
        require(offset < 0 || offset <= transfer.arena_bytes - object_bytes_,
                "An object reaches past the end of its arena.");
    for (const auto& [layer, type] : transfer.scanned) check_type(type);
    const auto& kinds = available_stores();
    require(std::count(kinds.begin(), kinds.end(), transfer.stores), "This processor lacks those stores.");
}

void Plan::list_tiles(const Transfer& transfer, int64_t chunk, const Layer& layer, std::vector<Tile>& tiles) const {
    const int64_t* objects = &transfer.offsets[chunk * shards_];
    if (*std::max_element(objects, objects + shards_) < 0) return;
    for (const Walk& walk : layer.walks)
        for (int64_t column = 0; column < blocks_per_object_; ++column) {
            const int64_t block = transfer.blocks[chunk * blocks_per_object_ + column];
            if (block == kSkip) continue;
            uint8_t* place = transfer.arena + layer.offset + column * layer.block_bytes + walk.offset;
            tiles.push_back({&patterns_[walk.pattern], walk.base + block * walk.block_stride, place, objects});
        }
}

std::vector<int64_t> Plan::run(const Transfer& transfer) const {
    check(transfer);
    // A step is one layer of one chunk.
    const int64_t layers = transfer.stop_layer - transfer.first_layer;
    const int64_t steps = layers * static_cast<int64_t>(transfer.offsets.size() / shards_);
    const int64_t step_bytes = object_bytes_ / static_cast<int64_t>(layers_.size()) * shards_;
    const int64_t steps_per_task = std::max<int64_t>(1, kTaskBytes / step_bytes);
    const int64_t threads = std::min(steps, steps * std::min(step_bytes, kBytesPerThread) / kBytesPerThread);
    std::atomic<int64_t> next{0};
    std::vector<std::atomic<bool>> is_bad(transfer.offsets.size() / shards_);
    in_parallel(threads - 1, transfer.threads, [&] {
        std::vector<Tile> tiles;
        for (int64_t first; (first = next.fetch_add(steps_per_task)) < steps; tiles.clear()) {
            for (int64_t step = first; step < std::min(steps, first + steps_per_task); ++step) {
                const int64_t chunk = step / layers, layer = transfer.first_layer + step % layers;
                const size_t earlier = tiles.size();
                list_tiles(transfer, chunk, layers_[layer], tiles);
                const auto scanned = transfer.scanned.find(layer);
                if (scanned == transfer.scanned.end()) continue;
                // The copy brings the pages into the processor's cache, so the scan reads no memory of its own.
                move(tiles, transfer.to_cache, transfer.stores);
                for (size_t index = earlier; index < tiles.size(); ++index)
                    if (page_has_non_finite(tiles[index], scanned->second)) is_bad[chunk] = true;
                tiles.clear();
            }
            move(tiles, transfer.to_cache, transfer.stores);
        }
    });
    std::vector<int64_t> bad;
    for (size_t chunk = 0; chunk < is_bad.size(); ++chunk)
        if (is_bad[chunk]) bad.push_back(chunk);
    return bad;
}

}  // namespace kvpool
