// The state of a GPU made of host memory: what is allocated and pinned, and what each stream has queued.
//
// Any thread may call any member. `state_` guards the tables and is never held while work runs, because work
// may need Python's lock. `running_` lets one thread at a time run work.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <vector>

// What a copy does when it meets a fault. controls.py has the same values.
enum Fault : long { kNone, kRefuse, kCrash, kIgnore };

// Python sets these, and reads the counts. controls.py has the same fields, and says what each means.
struct Controls {
    long free_memory, pin_limit, page_table_entry, takes_host_pointers;
    long batch_fault, batch_fault_on_registered, copy_fault_on_registered, largest_batch;
    long disorder, dry_run, sticky_error;
    long copy_calls, batch_calls, descriptors, pageable_copies, registered_bytes_copied, pinned_bytes;
};
extern "C" Controls standin_controls;

using Work = std::function<cudaError_t()>;
using Graph = std::vector<Work>;

struct Capture {
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    unsigned long long id;
    Graph* graph;
    bool broken = false;
};

struct Stream {
    std::deque<Work> waiting;
    long queued = 0, done = 0;
    std::optional<Capture> capture;
};

// The point in a stream at which an event was last recorded.
struct Event {
    Stream* stream = nullptr;
    long position = 0;
};

enum class Memory { kPageable, kDevice, kPinned, kRegistered, kAcrossABorder };

class Machine {
  public:
    struct Range {
        size_t size;
        Memory kind;
    };

    static Machine& get() {
        static auto* machine = new Machine;  // It is never destroyed, since torch calls the driver at exit.
        return *machine;
    }

    // Memory

    void add_range(const void* start, size_t size, Memory kind) {
        std::lock_guard lock(state_);
        ranges_[static_cast<const char*>(start)] = {size, kind};
    }

    std::optional<Range> remove_range(const void* start) {
        std::lock_guard lock(state_);
        auto node = ranges_.extract(static_cast<const char*>(start));
        return node ? std::optional(node.mapped()) : std::nullopt;
    }

    Memory kind_of(const void* pointer, size_t size) {
        std::lock_guard lock(state_);
        auto* start = static_cast<const char*>(pointer);
        auto next = ranges_.upper_bound(start);
        if (next != ranges_.begin()) {
            auto& [first, range] = *std::prev(next);
            if (start + size <= first + range.size) return range.kind;
            if (start < first + range.size) return Memory::kAcrossABorder;
        }
        return next != ranges_.end() && next->first < start + size ? Memory::kAcrossABorder : Memory::kPageable;
    }

    // Streams

    Stream* new_stream() {
        std::lock_guard lock(state_);
        return streams_.emplace_back(new Stream);
    }

    Stream* stream_of(cudaStream_t handle) { return handle ? reinterpret_cast<Stream*>(handle) : legacy_; }

    // Queues work, or adds it to the graph that the stream is capturing. Nothing runs yet.
    void enqueue(Stream* stream, Work work) {
        std::lock_guard lock(state_);
        if (stream->capture) return stream->capture->graph->push_back(std::move(work));
        stream->waiting.push_back(std::move(work));
        ++stream->queued;
    }

    Event mark(Stream* stream) {
        std::lock_guard lock(state_);
        return {stream, stream->queued};
    }

    bool has_passed(Event event) {
        std::lock_guard lock(state_);
        return !event.stream || event.stream->done >= event.position;
    }

    // Runs a stream up to the event and no further. Other streams advance meanwhile only by `disorder`.
    void wait_for(Event event) {
        std::lock_guard lock(running_);
        while (!has_passed(event)) {
            bool other = static_cast<long>(random_() % 100) < standin_controls.disorder;
            run_next(other ? any_busy_stream() : event.stream);
        }
    }

    // The same from inside running work, where the stream that waits must not advance.
    void run_until(Event event) {
        while (!has_passed(event)) run_next(event.stream);
    }

    void wait_for_all() {
        while (Stream* stream = any_busy_stream()) wait_for(mark(stream));
    }

    long waiting() {
        std::lock_guard lock(state_);
        long count = 0;
        for (Stream* stream : streams_) count += stream->queued - stream->done;
        return count;
    }

    // Graph capture

    std::optional<Capture> capture_of(Stream* stream) {
        std::lock_guard lock(state_);
        return stream->capture;
    }

    std::optional<Capture> exchange_capture(Stream* stream, std::optional<Capture> capture) {
        std::lock_guard lock(state_);
        std::swap(stream->capture, capture);
        return capture;
    }

    // A thread in this mode makes a call that is unsafe during a capture. True if that broke one.
    bool breaks_capture(cudaStreamCaptureMode mode) {
        std::lock_guard lock(state_);
        bool broke = false;
        for (Stream* stream : streams_) {
            auto& capture = stream->capture;
            if (!capture || mode == cudaStreamCaptureModeRelaxed) continue;
            bool own = capture->thread == std::this_thread::get_id();
            if (own ? capture->mode != cudaStreamCaptureModeRelaxed
                    : capture->mode == cudaStreamCaptureModeGlobal && mode == cudaStreamCaptureModeGlobal)
                broke = capture->broken = true;
        }
        return broke;
    }

  private:
    Stream* any_busy_stream() {
        std::lock_guard lock(state_);
        std::vector<Stream*> busy;
        for (Stream* stream : streams_)
            if (stream->done < stream->queued) busy.push_back(stream);
        return busy.empty() ? nullptr : busy[choice_() % busy.size()];
    }

    // An error in work is sticky: later work is dropped, and every call reports that error.
    void run_next(Stream* stream) {
        std::unique_lock lock(state_);
        Work work = std::move(stream->waiting.front());
        stream->waiting.pop_front();
        lock.unlock();
        if (!standin_controls.sticky_error && !standin_controls.dry_run)
            if (cudaError_t error = work()) standin_controls.sticky_error = error;
        lock.lock();
        ++stream->done;
    }

    std::mutex state_, running_;
    std::map<const char*, Range> ranges_;
    std::vector<Stream*> streams_;
    Stream* legacy_ = new_stream();
    std::minstd_rand random_, choice_;
};
