// Releases the GIL for a scope.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace kvpool {

// Before 3.14, Python ends a thread that asks for the GIL during its exit by unwinding it, which aborts the
// process inside a destructor such as that of nanobind's own guard. Such a thread sleeps here instead.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace kvpool
