// The part of the torch device `npu` that Python cannot supply: its memory, which is the host's, each
// thread's current device, and the operators that only allocate or make views. The rest is in dispatch.py.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {

using at::Tensor;
using std::optional;

constexpr auto NPU = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex DEVICE_COUNT = 8;
constexpr size_t ALIGNMENT = 512;
// So much of each new allocation is filled with 0xFF, which is NaN or -1. Otherwise an operator that has not
// run yet could seem to have, by what an earlier one left in the same place.
constexpr size_t POISONED_BYTES = 1 << 20;

// Where an address lies. A value from 0 up is a device's index. memory.py has the same names.
constexpr int PAGEABLE = -2, PINNED = -1;

thread_local c10::DeviceIndex current_device = 0;

// The ranges of memory that belong to a device or are pinned.
class AddressMap {
 public:
  bool add(uintptr_t start, size_t size, int place) {
    std::lock_guard lock(mutex_);
    auto next = ranges_.lower_bound(start + size);
    if (next != ranges_.begin() && std::prev(next)->second.end > start) return false;
    ranges_[start] = {start + size, place};
    return true;
  }

  bool remove(uintptr_t start) {
    std::lock_guard lock(mutex_);
    return ranges_.erase(start);
  }

  // PAGEABLE unless one range holds all of the bytes.
  int place_of(uintptr_t start, size_t size) {
    std::lock_guard lock(mutex_);
    auto next = ranges_.upper_bound(start);
    if (next == ranges_.begin()) return PAGEABLE;
    const Range& range = std::prev(next)->second;
    return start + size <= range.end ? range.place : PAGEABLE;
  }

 private:
  struct Range {
    uintptr_t end;
    int place;
  };
  std::mutex mutex_;
  std::map<uintptr_t, Range> ranges_;
};

AddressMap& addresses = *new AddressMap;  // Never destroyed, since tensors outlive static objects.

// Allocates the current device's memory, or pinned host memory.
struct TrackingAllocator : c10::Allocator {
  explicit TrackingAllocator(bool pinned) : pinned(pinned) {}

  c10::DataPtr allocate(size_t size) override {
    void* data = nullptr;
    if (size) {
      TORCH_CHECK(!posix_memalign(&data, ALIGNMENT, size), "Out of memory for ", size, " bytes");
      std::memset(data, 0xFF, std::min(size, POISONED_BYTES));
      addresses.add(reinterpret_cast<uintptr_t>(data), size, pinned ? PINNED : current_device);
    }
    return {data, data, &release, pinned ? c10::Device(c10::kCPU) : c10::Device(NPU, current_device)};
  }

  static void release(void* data) {
    addresses.remove(reinterpret_cast<uintptr_t>(data));
    std::free(data);
  }

  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }

  const bool pinned;
};

TrackingAllocator device_allocator(false), pinned_allocator(true);

// Torch's own idea of a stream is always the default one here. The real streams are in streams.py.
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return NPU; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }
  c10::Device getDevice() const override { return {NPU, current_device}; }
  void setDevice(c10::Device device) const override { current_device = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {NPU, std::exchange(current_device, device.index())};
  }
  c10::Stream getStream(c10::Device device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return getStream(stream.device()); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override {
    return addresses.place_of(reinterpret_cast<uintptr_t>(data), 1) == PINNED;
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

[[maybe_unused]] const bool registered =
    (c10::SetAllocator(NPU, &device_allocator), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

const c10::DispatchKeySet ON_NPU(c10::DispatchKey::PrivateUse1), ON_CPU(c10::DispatchKey::CPU);

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator, ON_NPU, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, ON_NPU, c10::dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef sizes, at::IntArrayRef strides) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_storage_offset(offset);
  strides.empty() ? impl.set_sizes_contiguous(sizes) : impl.set_sizes_and_strides(sizes, strides);
  return tensor;
}

// Returns a CPU tensor over the same bytes, which it keeps alive.
Tensor host_alias(const Tensor& tensor) {
  const c10::Storage& owner = tensor.storage();
  auto drop = [](void* context) { delete static_cast<c10::Storage*>(context); };
  c10::DataPtr data(owner.mutable_data(), new c10::Storage(owner), drop, c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner.nbytes(), std::move(data));
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), ON_CPU, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
}

TORCH_LIBRARY(hostnpu, library) { library.def("host_alias", host_alias); }

extern "C" {
int hostnpu_place_of(uintptr_t start, size_t size) { return addresses.place_of(start, size); }
bool hostnpu_pin(uintptr_t start, size_t size) { return addresses.add(start, size, PINNED); }
bool hostnpu_unpin(uintptr_t start) { return addresses.remove(start); }
}
