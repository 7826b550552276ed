// Moves a batch of objects between memory and their files. Any thread may call.
//
// Neighbours in a file become one request, and direct requests run at once through Linux's own asynchronous I/O.
// That needs no library and, unlike io_uring, is allowed in a default container. Without it they run one after
// another, and where the file system refuses direct I/O they go through the page cache.
#pragma once

#include <string>
#include <vector>

#include "record.h"

namespace kvpool::disk {

// What became of an object: one of these, or the `errno` of the call that failed.
enum Outcome : uint8_t { kMoved = 0, kSkipped = 254, kDamaged = 255 };

struct Batch {
  std::vector<std::string> directories;
  const Record* records;         // those without an event are skipped
  std::vector<uint8_t*> values;  // per record, `value_bytes` long; nothing beyond that is touched
  bool is_write, is_direct;
};

// Returns an outcome for each record, once the kernel has let go of every value.
std::string transfer(const Batch& batch);

}  // namespace kvpool::disk
