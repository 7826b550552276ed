// The Python module `kvpool_native._disk`. Any thread may call, and whatever can take long releases the GIL.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cerrno>
#include <deque>
#include <mutex>
#include <optional>

#include "../released_gil.h"
#include "table.h"
#include "transfer.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvpool::disk;

namespace {

// Getting the GIL back can take 5 ms, so it is kept for work on fewer records, which takes microseconds.
constexpr size_t kManyRecords = 1024;

using kvpool::ReleasedGil;

class Buffer {
 public:
  Buffer(nb::handle object, bool writable) {
    if (PyObject_GetBuffer(object.ptr(), &view_, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE)) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }
  uint8_t* data() const { return static_cast<uint8_t*>(view_.buf); }
  size_t size() const { return view_.len; }

 private:
  Py_buffer view_;
};

class RecordBuffer : Buffer {
 public:
  RecordBuffer(nb::handle object, bool writable) : Buffer(object, writable) {
    if (size() % sizeof(Record)) throw std::invalid_argument("A record has 72 bytes.");
  }
  Record* records() const { return reinterpret_cast<Record*>(data()); }
  size_t count() const { return size() / sizeof(Record); }
};

// Returns work(records, count).
template <class Work>
auto on_records(nb::handle object, bool writable, Work work) {
  RecordBuffer buffer(object, writable);
  std::optional<ReleasedGil> released;
  if (buffer.count() >= kManyRecords) released.emplace();
  return work(buffer.records(), buffer.count());
}

struct SharedTable {
  Table table;
  std::mutex mutex;

  // Returns work(table), which takes `records` records and may add `added` objects. It keeps the GIL only if it
  // neither waits nor takes long, since the whole process would stand still meanwhile.
  // No Python code may run under the mutex, whose holder could then wait for the GIL.
  template <class Work>
  auto locked(Work work, size_t records = 0, size_t added = 0) {
    if (records < kManyRecords) {
      std::unique_lock guard(mutex, std::try_to_lock);
      if (guard && !(added && table.grows_with(added))) return work(table);
    }
    ReleasedGil released;
    std::lock_guard guard(mutex);
    return work(table);
  }
};

nb::bytes pack(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::bytes move_values(std::vector<nb::bytes> directories, nb::handle records, nb::sequence values, bool is_write,
                      bool is_direct) {
  Buffer places(records, false);
  if (places.size() != nb::len(values) * sizeof(Record)) throw std::invalid_argument("Each value needs a record.");
  Batch batch{{}, reinterpret_cast<Record*>(places.data()), {}, is_write, is_direct};
  for (const nb::bytes& path : directories) batch.directories.emplace_back(path.c_str(), path.size());
  std::deque<Buffer> buffers;
  for (size_t i = 0; i < places.size() / sizeof(Record); ++i) {
    const Buffer& buffer = buffers.emplace_back(nb::object(values[i]), !is_write);
    if (buffer.size() != batch.records[i].value_bytes()) {
      throw std::invalid_argument("A value must be 64 bytes longer than its key says.");
    }
    if (batch.records[i].directory >= batch.directories.size()) throw std::invalid_argument("No such directory.");
    batch.values.push_back(buffer.data());
  }
  std::string outcomes;
  {
    ReleasedGil released;
    outcomes = transfer(batch);
  }
  return pack(outcomes);
}

// Returns false if the file system lacks the mode. `os.posix_fallocate` has none, and would write zeros instead.
bool change_space(int descriptor, int mode, int64_t offset, int64_t size) {
  int error;
  {
    ReleasedGil released;
    do error = fallocate(descriptor, mode, offset, size) ? errno : 0;
    while (error == EINTR);
  }
  if (!error || error == EOPNOTSUPP || error == ENOSYS) return !error;
  errno = error;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

}  // namespace

NB_MODULE(_disk, module) {
  nb::set_leak_warnings(false);  // a daemon thread may hold a table at exit
  module.attr("MOVED") = int(kMoved);
  module.attr("SKIPPED") = int(kSkipped);
  module.attr("DAMAGED") = int(kDamaged);
  module.def("transfer", &move_values, "directories"_a, "records"_a, "values"_a, "is_write"_a, "is_direct"_a);
  module.def("preallocate", [](int descriptor, int64_t size) { return change_space(descriptor, 0, 0, size); });
  module.def("punch_hole", [](int descriptor, int64_t offset, int64_t size) {
    return change_space(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
  });
  module.def("seal", [](nb::handle object) {
    on_records(object, true, [](Record* records, size_t count) {
      for (size_t i = 0; i < count; ++i) {
        records[i].directory = 0;
        records[i].check = records[i].checksum();
      }
    });
  });
  module.def("verify", [](nb::handle object) {
    on_records(object, true, [](Record* records, size_t count) {
      for (size_t i = 0; i < count; ++i) {
        if (records[i].check != records[i].checksum()) records[i] = {};
      }
    });
  });
  module.def("fingerprints", [](nb::handle object) {
    return pack(on_records(object, false, [](Record* records, size_t count) {
      std::string all;
      for (size_t i = 0; i < count; ++i) {
        uint64_t fingerprint = records[i].fingerprint();
        all.append(reinterpret_cast<const char*>(&fingerprint), sizeof fingerprint);
      }
      return all;
    }));
  });

  nb::class_<SharedTable>(module, "Table")
      .def(nb::init<>())
      .def("apply",
           [](SharedTable& self, nb::handle object) {
             RecordBuffer buffer(object, false);
             auto apply = [&](Table& table) { return table.apply(buffer.records(), buffer.count()); };
             return pack(self.locked(apply, buffer.count(), buffer.count()));
           })
      .def(
          "locate",
          [](SharedTable& self, nb::handle object, uint8_t directory, bool with_reserved) {
            RecordBuffer buffer(object, true);
            auto locate = [&](Table& table) {
              table.locate(buffer.records(), buffer.count(), directory, with_reserved);
            };
            self.locked(locate, buffer.count());
          },
          "records"_a, "directory"_a = 0, "with_reserved"_a = false)
      .def("states",
           [](SharedTable& self, nb::handle object) {
             RecordBuffer buffer(object, false);
             auto states = [&](Table& table) { return table.states(buffer.records(), buffer.count()); };
             return pack(self.locked(states, buffer.count()));
           })
      .def("totals",
           [](SharedTable& self) {
             Table::Totals totals = self.locked([](Table& table) { return table.totals(); });
             return nb::make_tuple(totals.objects, totals.bytes);
           })
      .def("namespaces",
           [](SharedTable& self) {
             nb::dict all;
             for (const auto& [name, totals] : self.locked([](Table& table) { return table.namespaces(); })) {
               all[nb::bytes(name.data(), name.size())] = nb::make_tuple(totals.objects, totals.bytes);
             }
             return all;
           })
      .def("segments",
           [](SharedTable& self) {
             nb::dict all;
             for (const auto& [segment, pages] : self.locked([](Table& table) { return table.segments(); })) {
               all[nb::int_(segment)] = pages;
             }
             return all;
           })
      .def("uses_segment", [](SharedTable& self, uint32_t segment) {
        return self.locked([&](Table& table) { return table.segments().count(segment) > 0; });
      });
}
