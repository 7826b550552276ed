#include "transfer.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <tuple>

namespace kvpool::disk {

namespace {

constexpr size_t kDepth = 32;  // requests in flight, and so open files, for each call
constexpr uint64_t kRequestBytes = 4 << 20;
constexpr size_t kRequestObjects = 256;

// A queue of the kernel's, or none if it refuses. Queues are reused, since destroying one takes milliseconds.
class KernelQueue {
 public:
  KernelQueue() {
    std::lock_guard guard(mutex_);
    if (owner_ != getpid()) idle_.clear();  // a forked child inherits no queue
    owner_ = getpid();
    if (!idle_.empty()) {
      context_ = idle_.back();
      idle_.pop_back();
    } else if (syscall(SYS_io_setup, kDepth, &context_)) {
      context_ = 0;
    }
  }
  KernelQueue(const KernelQueue&) = delete;
  ~KernelQueue() {
    std::lock_guard guard(mutex_);
    if (context_) idle_.push_back(context_);
  }

  // Returns how many of the requests, from the first, have started.
  size_t submit(iocb** requests, size_t count) {
    return context_ ? std::max(syscall(SYS_io_submit, context_, count, requests), 0L) : 0;
  }

  // Waits for `count` requests, and returns for how many of them there is an event.
  size_t wait(io_event* events, size_t count) {
    size_t ended = 0;
    while (ended < count) {
      long more = syscall(SYS_io_getevents, context_, count - ended, count - ended, events + ended, nullptr);
      if (more < 0 && errno != EINTR) {
        syscall(SYS_io_destroy, context_);  // this waits for them too
        context_ = 0;
        break;
      }
      ended += std::max(more, 0L);
    }
    return ended;
  }

 private:
  aio_context_t context_ = 0;
  static inline std::mutex& mutex_ = *new std::mutex;  // never destroyed: a thread may outlive `main`
  static inline std::vector<aio_context_t>& idle_ = *new std::vector<aio_context_t>;
  static inline pid_t owner_ = 0;
};

std::string hex(const uint8_t* bytes, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += {"0123456789abcdef"[bytes[i] >> 4], "0123456789abcdef"[bytes[i] & 15]};
  return text;
}

std::string path_of(const Batch& batch, const Record& record) {
  const std::string& directory = batch.directories[record.directory];
  if (!record.segment) {
    return directory + "/objects/" + hex(record.key, kNamespaceBytes) + "/" +
           hex(record.key + kNamespaceBytes, kKeyBytes - kNamespaceBytes);
  }
  char name[9];
  std::snprintf(name, sizeof name, "%08x", unsigned(record.segment));
  return directory + "/segments/" + name;
}

// A file is opened for each call. That makes a network file system look at its server, and flush when it closes.
struct File {
  File(const std::string& path, bool is_write, bool direct) : is_direct(direct) {
    int flags = O_CLOEXEC | (is_write ? O_WRONLY : O_RDONLY);
    descriptor = open(path.c_str(), flags | (direct ? O_DIRECT : 0));
    if (descriptor < 0 && errno == EINVAL) {
      is_direct = false;
      descriptor = open(path.c_str(), flags);
    }
    error = descriptor < 0 ? errno : 0;
    // Reading ahead would cache slots that another host has yet to write.
    if (!error && !is_direct) posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
  }
  File(const File&) = delete;
  ~File() {
    if (!error) close(descriptor);
  }

  int descriptor, error;
  bool is_direct;
};

// Objects whose slots follow each other in one file. The whole pages of an aligned value move in place. The rest
// of each slot passes through `bounce_`, so that its padding is zeros and never what lay behind the value.
class Request {
 public:
  Request(const Batch& batch, std::vector<size_t> objects, std::shared_ptr<File> file)
      : batch_(batch), objects_(std::move(objects)), file_(std::move(file)) {
    uint64_t bounced = 0;
    for (size_t object : objects_) {
      bytes_ += slot_bytes(object);
      bounced += slot_bytes(object) - in_place(object);
    }
    bounce_.reset(static_cast<uint8_t*>(std::aligned_alloc(kPageBytes, bounced)));
    if (!bounce_) throw std::bad_alloc();
    uint8_t* rest = bounce_.get();
    for (size_t object : objects_) {
      uint64_t body = in_place(object), size = slot_bytes(object) - body;
      if (body) pieces_.push_back({batch_.values[object], body});
      pieces_.push_back({rest, size});
      if (batch_.is_write) pack(object, rest);
      rest += size;
    }
    control_.aio_data = reinterpret_cast<uintptr_t>(this);
    control_.aio_lio_opcode = batch_.is_write ? IOCB_CMD_PWRITEV : IOCB_CMD_PREADV;
    control_.aio_fildes = file_->descriptor;
    control_.aio_buf = reinterpret_cast<uintptr_t>(pieces_.data());
    control_.aio_nbytes = pieces_.size();
    control_.aio_offset = uint64_t(batch_.records[objects_[0]].page) * kPageBytes;
  }

  // Returns what to submit, or null for a request that goes through the page cache.
  iocb* start() {
    if (file_->error) return nullptr;
    if (file_->is_direct) return &control_;
    if (!batch_.is_write) posix_fadvise(file_->descriptor, control_.aio_offset, bytes_, POSIX_FADV_WILLNEED);
    return nullptr;
  }

  void ended(int64_t result) { moved_ = std::max<int64_t>(result, 0); }

  // Moves whatever the kernel's queue has not, and sets the outcomes.
  void finish(std::string& outcomes) {
    int error = file_->error ? file_->error : move_rest();
    uint64_t start = 0;
    uint8_t* rest = bounce_.get();
    for (size_t object : objects_) {
      if (start + stored_bytes(object) > moved_) {
        outcomes[object] = char(error ? error : kDamaged);
      } else {
        outcomes[object] = char(batch_.is_write || unpack(object, rest) ? kMoved : kDamaged);
      }
      start += slot_bytes(object);
      rest += slot_bytes(object) - in_place(object);
    }
  }

 private:
  uint64_t slot_bytes(size_t object) const { return batch_.records[object].pages() * kPageBytes; }

  uint64_t stored_bytes(size_t object) const {
    return batch_.records[object].segment ? slot_bytes(object) : batch_.records[object].value_bytes();
  }

  uint64_t in_place(size_t object) const {
    bool aligned = reinterpret_cast<uintptr_t>(batch_.values[object]) % kPageBytes == 0;
    return aligned || !file_->is_direct ? batch_.records[object].value_bytes() / kPageBytes * kPageBytes : 0;
  }

  void pack(size_t object, uint8_t* rest) const {
    Record record = batch_.records[object];
    record.event = kStored;
    record.directory = 0;
    record.check = record.checksum();
    uint64_t body = in_place(object), size = record.value_bytes() - body;
    uint64_t trailer = slot_bytes(object) - body - sizeof record;
    std::memcpy(rest, batch_.values[object] + body, size);
    std::memset(rest + size, 0, trailer - size);
    std::memcpy(rest + trailer, &record, sizeof record);
  }

  // Returns whether the slot ends with the object's key, which one that is erased or unwritten does not.
  bool unpack(size_t object, const uint8_t* rest) const {
    const Record& record = batch_.records[object];
    uint64_t body = in_place(object);
    std::memcpy(batch_.values[object] + body, rest, record.value_bytes() - body);
    return !record.segment || !std::memcmp(rest + slot_bytes(object) - body - sizeof record, record.key, kKeyBytes);
  }

  // Returns an `errno`, or 0 when all has moved or the file has ended.
  int move_rest() {
    uint64_t wanted = bytes_ - slot_bytes(objects_.back()) + stored_bytes(objects_.back());
    bool may_be_direct = batch_.is_direct;
    while (moved_ < wanted) {
      std::vector<iovec> left;
      uint64_t skip = moved_;
      for (const iovec& piece : pieces_) {
        if (skip < piece.iov_len) left.push_back({static_cast<uint8_t*>(piece.iov_base) + skip, piece.iov_len - skip});
        skip -= std::min<uint64_t>(skip, piece.iov_len);
      }
      auto move = batch_.is_write ? pwritev : preadv;
      ssize_t count = move(file_->descriptor, left.data(), int(left.size()), control_.aio_offset + moved_);
      if (count > 0) {
        moved_ += count;
      } else if (count == 0) {
        return batch_.is_write ? EIO : 0;
      } else if (may_be_direct && (errno == EINVAL || errno == EFAULT)) {
        // Its blocks are larger than a page, it takes no direct I/O after all, or this memory cannot be pinned.
        fcntl(file_->descriptor, F_SETFL, 0);
        may_be_direct = false;
      } else if (errno != EINTR) {
        return errno;
      }
    }
    return 0;
  }

  const Batch& batch_;
  std::vector<size_t> objects_;
  std::shared_ptr<File> file_;
  std::unique_ptr<uint8_t, void (*)(void*)> bounce_{nullptr, std::free};
  std::vector<iovec> pieces_;
  iocb control_ = {};
  uint64_t bytes_ = 0, moved_ = 0;
};

bool in_one_segment(const Record& one, const Record& other) {
  return one.segment && one.segment == other.segment && one.directory == other.directory;
}

// Groups the objects into runs of neighbours. The drives take turns, so that all of them work at once.
std::vector<std::vector<size_t>> plan(const Batch& batch) {
  const Record* records = batch.records;
  std::vector<size_t> order;
  for (size_t object = 0; object < batch.values.size(); ++object) {
    if (records[object].event != kNoEvent) order.push_back(object);
  }
  auto place = [&](size_t i) { return std::make_tuple(records[i].directory, +records[i].segment, +records[i].page); };
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return place(a) < place(b); });

  std::multimap<size_t, std::vector<size_t>> by_turn;
  std::vector<size_t> turns(batch.directories.size());
  std::vector<size_t>* run = nullptr;
  for (size_t object : order) {
    const Record& record = records[object];
    bool continues = run && run->size() < kRequestObjects && in_one_segment(records[run->back()], record) &&
                     records[run->back()].page + records[run->back()].pages() == record.page &&
                     uint64_t(record.page - records[run->front()].page) * kPageBytes < kRequestBytes;
    if (!continues) run = &by_turn.emplace(turns[record.directory]++, std::vector<size_t>())->second;
    run->push_back(object);
  }
  std::vector<std::vector<size_t>> runs;
  for (auto& entry : by_turn) runs.push_back(std::move(entry.second));
  return runs;
}

}  // namespace

std::string transfer(const Batch& batch) {
  std::string outcomes(batch.values.size(), char(kSkipped));
  std::vector<std::vector<size_t>> runs = plan(batch);
  KernelQueue queue;
  for (size_t first = 0; first < runs.size(); first += kDepth) {
    std::map<std::string, std::shared_ptr<File>> files;
    std::vector<std::unique_ptr<Request>> requests;
    std::vector<iocb*> controls;
    for (size_t run = first; run < std::min(first + kDepth, runs.size()); ++run) {
      std::string path = path_of(batch, batch.records[runs[run][0]]);
      std::shared_ptr<File>& file = files[path];
      if (!file) file = std::make_shared<File>(path, batch.is_write, batch.is_direct);
      requests.push_back(std::make_unique<Request>(batch, std::move(runs[run]), file));
      if (iocb* control = requests.back()->start()) controls.push_back(control);
    }
    // Nothing may throw between these two calls, while the kernel uses the requests.
    io_event events[kDepth];
    size_t started = controls.empty() ? 0 : queue.submit(controls.data(), controls.size());
    size_t ended = queue.wait(events, started);
    for (size_t i = 0; i < ended; ++i) reinterpret_cast<Request*>(events[i].data)->ended(events[i].res);
    for (auto& request : requests) request->finish(outcomes);
  }
  return outcomes;
}

}  // namespace kvpool::disk
