// The calls of NVIDIA's runtime and driver that torch, Triton and kvpool make, compiled against NVIDIA's headers.
//
// A call that is missing here reaches the real runtime, which finds no GPU and fails.
#define __CUDA_API_VERSION_INTERNAL  // declares every version of each symbol under its own name
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>

#include "machine.h"

Controls standin_controls;

namespace {

constexpr int kDevices = 2, kVersion = 13000;
constexpr size_t kPage = 4096;
Controls& controls = standin_controls;

thread_local int current_device;
thread_local bool has_context;
thread_local cudaError_t last_error;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// Python's side: a launch becomes a ticket, and running a ticket runs the kernel.
long (*ticket_for_launch)(void* function, unsigned x, unsigned y, unsigned threads, void** parameters);
int (*run_ticket)(long ticket, bool again);

Machine& machine() { return Machine::get(); }
void add(long& count, long amount) { __atomic_add_fetch(&count, amount, __ATOMIC_RELAXED); }

template <class Handle>
Handle new_handle() {
    static std::atomic<uintptr_t> next{0x1000};
    return reinterpret_cast<Handle>(next += 16);
}

// Ends a runtime call. The thread remembers an error until `cudaGetLastError`.
cudaError_t result(cudaError_t error = cudaSuccess) {
    has_context = true;
    if (controls.sticky_error) error = static_cast<cudaError_t>(controls.sticky_error);
    if (error) last_error = error;
    return error;
}

// Makes a call that is not allowed during a graph capture.
template <class Call>
cudaError_t outside_capture(Call call) {
    return result(machine().breaks_capture(capture_mode) ? cudaErrorStreamCaptureUnsupported : call());
}

cudaError_t wait_for(Event event) {
    return outside_capture([&] { return machine().wait_for(event), cudaSuccess; });
}

void* map_pages(size_t size, int access = PROT_READ | PROT_WRITE) {
    return mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

cudaError_t allocate(void** pointer, size_t size, Memory kind) {
    if (kind == Memory::kDevice) {
        if (static_cast<long>(size) > controls.free_memory) return cudaErrorMemoryAllocation;
        add(controls.free_memory, -size);
    }
    machine().add_range(*pointer = map_pages(size), size, kind);
    return cudaSuccess;
}

cudaError_t release(void* pointer) {
    machine().wait_for_all();
    auto range = machine().remove_range(pointer);
    if (!range) return pointer ? cudaErrorInvalidValue : cudaSuccess;
    if (range->kind == Memory::kDevice) add(controls.free_memory, range->size);
    munmap(pointer, range->size);
    return cudaSuccess;
}

void count_pinning(long size) {
    add(controls.pinned_bytes, size);
    add(controls.free_memory, -size / static_cast<long>(kPage) * controls.page_table_entry);
}

// Queues one copy. `fault` strikes any copy, and `fault_on_registered` one that touches registered memory.
cudaError_t queue_copy(void* to, const void* from, size_t size, Stream* stream, long fault, long fault_on_registered) {
    Memory target = machine().kind_of(to, size), source = machine().kind_of(from, size);
    auto touches = [=](Memory kind) { return target == kind || source == kind; };
    if (touches(Memory::kAcrossABorder) || !touches(Memory::kDevice)) return cudaErrorInvalidValue;
    if (touches(Memory::kRegistered) && !fault) fault = fault_on_registered;
    if (fault == kRefuse) return cudaErrorNotSupported;
    add(controls.descriptors, 1);
    add(controls.registered_bytes_copied, touches(Memory::kRegistered) ? size : 0);
    machine().enqueue(stream, [=] {
        bool moved = machine().kind_of(to, size) != target || machine().kind_of(from, size) != source;
        if (fault == kCrash || (moved && !touches(Memory::kPageable))) return cudaErrorIllegalAddress;
        if (fault != kIgnore) std::memmove(to, from, size);
        return cudaSuccess;
    });
    if (!touches(Memory::kPageable)) return cudaSuccess;
    add(controls.pageable_copies, 1);  // Such a copy makes the calling thread wait for the stream.
    machine().wait_for(machine().mark(stream));
    return cudaSuccess;
}

void queue_ticket(Stream* stream, long ticket) {
    bool captured = machine().capture_of(stream).has_value();
    machine().enqueue(stream, [=] { return run_ticket(ticket, captured) ? cudaErrorIllegalAddress : cudaSuccess; });
}

template <class To, class From>
CUresult answer(To* place, From value) {
    *place = static_cast<To>(value);
    return CUDA_SUCCESS;
}

template <class To, class From>
cudaError_t tell(To* place, From value) {
    if (place) *place = static_cast<To>(value);
    return cudaSuccess;
}

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

extern "C" {

// For Python

void standin_connect(decltype(ticket_for_launch) launch, decltype(run_ticket) run) {
    ticket_for_launch = launch;
    run_ticket = run;
}
void standin_enqueue(cudaStream_t stream, long ticket) { queue_ticket(machine().stream_of(stream), ticket); }
long standin_waiting() { return machine().waiting(); }
void standin_run_all() { machine().wait_for_all(); }
bool standin_is_on_device(void* start, size_t size) { return machine().kind_of(start, size) == Memory::kDevice; }

// The runtime: devices and errors

cudaError_t cudaGetDeviceCount(int* count) { return tell(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return tell(device, current_device); }
cudaError_t cudaSetDevice(int device) { return current_device = device, has_context = true, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return tell(version, kVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return tell(version, kVersion); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return tell(value, 1); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    *properties = {};
    std::strcpy(properties->name, "Stand-in GPU");
    properties->major = 9;
    properties->warpSize = 32;
    properties->multiProcessorCount = 132;
    properties->totalGlobalMem = size_t{80} << 30;
    properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
    return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
    if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = reinterpret_cast<void*>(not_supported);
    return tell(found, cudaDriverEntryPointSuccess);
}

// The runtime: torch's own kernels are machine code. operators.py replaces those in use, and any other fails.

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, CUstream_st*) { return result(cudaErrorNoKernelImageForDevice); }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
    return result(cudaErrorNoKernelImageForDevice);
}

// The runtime: memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *free = std::max(controls.free_memory, 0L);
    *total = size_t{80} << 30;
    return result();
}
cudaError_t cudaMalloc(void** pointer, size_t size) {
    return outside_capture([&] { return allocate(pointer, size, Memory::kDevice); });
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
    return outside_capture([&] { return allocate(pointer, size, Memory::kPinned); });
}
cudaError_t cudaFree(void* pointer) { return outside_capture([&] { return release(pointer); }); }
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
    return outside_capture([&] {
        if (!size || size % kPage || reinterpret_cast<uintptr_t>(pointer) % kPage) return cudaErrorInvalidValue;
        if (machine().kind_of(pointer, size) != Memory::kPageable) return cudaErrorHostMemoryAlreadyRegistered;
        if (controls.pinned_bytes + static_cast<long>(size) > controls.pin_limit) return cudaErrorMemoryAllocation;
        machine().add_range(pointer, size, Memory::kRegistered);
        count_pinning(size);
        return cudaSuccess;
    });
}
cudaError_t cudaHostUnregister(void* pointer) {
    return outside_capture([&] {
        auto range = machine().remove_range(pointer);
        if (range) count_pinning(-static_cast<long>(range->size));
        return range ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
    });
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    Memory kind = machine().kind_of(pointer, 1);
    *attributes = {};
    attributes->device = current_device;
    attributes->type = kind == Memory::kDevice     ? cudaMemoryTypeDevice
                       : kind == Memory::kPageable ? cudaMemoryTypeUnregistered
                                                   : cudaMemoryTypeHost;
    return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    add(controls.copy_calls, 1);
    return result(queue_copy(to, from, size, machine().stream_of(stream), kNone, controls.copy_fault_on_registered));
}

// The runtime: streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, tell(greatest, -5); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    return tell(stream, reinterpret_cast<cudaStream_t>(machine().new_stream()));
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    return tell(event, reinterpret_cast<cudaEvent_t>(new Event));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete reinterpret_cast<Event*>(event), cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    *reinterpret_cast<Event*>(event) = machine().mark(machine().stream_of(stream));
    return result();
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
    return machine().has_passed(*reinterpret_cast<Event*>(event)) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
    Event event = *reinterpret_cast<Event*>(handle);
    machine().enqueue(machine().stream_of(stream), [=] { return machine().run_until(event), cudaSuccess; });
    return result();
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(*reinterpret_cast<Event*>(event)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(machine().mark(machine().stream_of(stream))); }
cudaError_t cudaDeviceSynchronize() {
    return outside_capture([] { return machine().wait_for_all(), cudaSuccess; });
}

// The runtime: graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    return std::swap(*mode, capture_mode), cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    auto* graph = new Graph;
    auto id = reinterpret_cast<unsigned long long>(graph);
    machine().exchange_capture(machine().stream_of(stream), Capture{mode, std::this_thread::get_id(), id, graph});
    return result();
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    auto capture = machine().exchange_capture(machine().stream_of(stream), std::nullopt);
    if (!capture || capture->broken) return result(cudaErrorStreamCaptureInvalidated);
    return tell(graph, reinterpret_cast<cudaGraph_t>(capture->graph));
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    auto capture = machine().capture_of(machine().stream_of(stream));
    if (!capture) return tell(status, cudaStreamCaptureStatusNone);
    tell(id, capture->id);
    tell(graph, reinterpret_cast<cudaGraph_t>(capture->graph));
    return tell(status, cudaStreamCaptureStatusActive);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    return tell(count, reinterpret_cast<Graph*>(graph)->size());
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    return tell(executable, reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph))));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    for (const Work& work : *reinterpret_cast<Graph*>(executable)) machine().enqueue(machine().stream_of(stream), work);
    return result();
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete reinterpret_cast<Graph*>(graph), cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete reinterpret_cast<Graph*>(graph), cudaSuccess; }

// The driver: contexts and modules

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, kVersion); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "an error of the stand-in driver"); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuDeviceGetCount(int* count) { return answer(count, kDevices); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
        return answer(value, controls.takes_host_pointers);
    return answer(value, 1 << 16);  // Triton asks only for limits.
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return answer(context, new_handle<CUcontext>()); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) { return answer(active, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, has_context ? new_handle<CUcontext>() : nullptr); }
CUresult cuCtxSetCurrent(CUcontext) { return has_context = true, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current_device); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return answer(value, 0); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, new_handle<CUmodule>()); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
    return answer(function, new_handle<CUfunction>());
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    return answer(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
    if (machine().kind_of(reinterpret_cast<void*>(pointer), 1) == Memory::kPageable) return CUDA_ERROR_INVALID_VALUE;
    return answer(static_cast<CUdeviceptr*>(value), pointer);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    cudaThreadExchangeStreamCaptureMode(reinterpret_cast<cudaStreamCaptureMode*>(mode));
    return CUDA_SUCCESS;
}

// The driver: work

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** parameters, void**) {
    if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
    if (launch->gridDimY > 65535 || launch->gridDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
    long ticket = ticket_for_launch(function, launch->gridDimX, launch->gridDimY, launch->blockDimX, parameters);
    if (!ticket) return CUDA_ERROR_INVALID_PTX;
    queue_ticket(machine().stream_of(launch->hStream), ticket);
    return static_cast<CUresult>(controls.sticky_error);
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* firsts, size_t kinds, size_t* failed,
                            CUstream stream) {
    CUmemcpyAttributes plain{};
    plain.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
    if (!stream || !count || kinds != 1 || firsts[0] || std::memcmp(attributes, &plain, sizeof plain))
        return CUDA_ERROR_INVALID_VALUE;
    add(controls.batch_calls, 1);
    long fault = static_cast<long>(count) > controls.largest_batch ? kCrash : controls.batch_fault;
    for (size_t i = 0; i < count; ++i) {
        *failed = i;
        if (cudaError_t error = queue_copy(reinterpret_cast<void*>(to[i]), reinterpret_cast<void*>(from[i]), sizes[i],
                                           machine().stream_of(stream), fault, controls.batch_fault_on_registered))
            return static_cast<CUresult>(error);
    }
    return static_cast<CUresult>(controls.sticky_error);
}

// The driver: virtual memory. A range is the device's from the call that grants access to it.

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* kind, CUmemAllocationGranularity_flags) {
    return kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE ? answer(size, 2 << 20) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr, unsigned long long) {
    return answer(start, reinterpret_cast<CUdeviceptr>(map_pages(size, PROT_NONE)));
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t, const CUmemAllocationProp* kind, unsigned long long) {
    return kind->type == CU_MEM_ALLOCATION_TYPE_PINNED ? answer(handle, 1) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access, size_t) {
    if (access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) return CUDA_ERROR_INVALID_VALUE;
    mprotect(reinterpret_cast<void*>(start), size, PROT_READ | PROT_WRITE);
    machine().add_range(reinterpret_cast<void*>(start), size, Memory::kDevice);
    return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }
CUresult cuMemUnmap(CUdeviceptr start, size_t) {
    return machine().remove_range(reinterpret_cast<void*>(start)), CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
    return munmap(reinterpret_cast<void*>(start), size), CUDA_SUCCESS;
}

}  // extern "C"
