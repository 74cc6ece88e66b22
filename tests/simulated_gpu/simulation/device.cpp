// A device that calls itself "cuda" in a CPU build of torch. Its memory is the host's.
// Allocation, views, streams and events are here. They leave notes, which ledger.py reads.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <set>
#include <map>
#include <mutex>

using namespace c10;

namespace {

constexpr DeviceIndex kDevices = 8;

// The same numbers as `Note` in ledger.py.
enum Note {
  ALLOCATE, FREE, RECORD_STREAM, RECORD_EVENT, WAIT_EVENT,
  SYNC_STREAM, SYNC_EVENT, SYNC_DEVICE, QUERY_STREAM, QUERY_EVENT,
};

// Never destroyed, since tensors are still freed while the process exits.
auto& lock = *new std::mutex;
auto& notes = *new std::deque<std::array<int64_t, 3>>;
auto& recorded_at = *new std::map<void*, std::chrono::steady_clock::time_point>;
auto& pinned = *new std::set<const void*>;

thread_local int64_t stream_now = 0;
thread_local DeviceIndex device_now = 0;
std::atomic<int64_t> streams{0}, events{0};
void (*read_notes)() = nullptr;

void note(Note what, int64_t subject, int64_t stream) {
  std::lock_guard held(lock);
  notes.push_back({what, subject, stream});
}

// The host's next line may read what it has waited for, so these notes cannot lie unread.
bool note_now(Note what, int64_t subject, int64_t stream) {
  note(what, subject, stream);
  read_notes();
  return true;
}

Stream stream_of(DeviceIndex index, int64_t id) {
  return Stream(Stream::UNSAFE, Device(kCUDA, index < 0 ? device_now : index), id);
}

struct DeviceMemory : Allocator {
  static void release(void* data) {
    if (data) note(FREE, (int64_t)data, 0);
    free(data);
  }
  DataPtr allocate(size_t size) override {
    void* data = size ? aligned_alloc(512, (size + 511) / 512 * 512) : nullptr;
    if (data) {
      memset(data, 0xFF, size);  // What nobody has written reads as NaN, or as -1.
      note(ALLOCATE, (int64_t)data, stream_now);
    }
    return {data, data, &release, Device(kCUDA, device_now)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} device_memory;

struct PinnedMemory : Allocator {
  static void release(void* data) {
    std::lock_guard held(lock);
    pinned.erase(data);
    free(data);
  }
  DataPtr allocate(size_t size) override {
    void* data = aligned_alloc(64, (size + 64) / 64 * 64);
    std::lock_guard held(lock);
    pinned.insert(data);
    return {data, data, &release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned_memory;

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCUDA, device_now); }
  void setDevice(Device device) const override {
    if (device.index() >= 0) device_now = device.index();
  }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream_of(device.index(), stream_now); }
  Stream getDefaultStream(Device device) const override { return stream_of(device.index(), 0); }
  Stream getNewStream(Device device, int) const override {
    return stream_of(device.index(), ++streams);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    auto before = getStream(stream.device());
    stream_now = stream.id();
    return before;
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    note(RECORD_STREAM, (int64_t)data.get(), stream.id());
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    if (!*event) *event = (void*)++events;
    note(RECORD_EVENT, (int64_t)*event, stream.id());
    std::lock_guard held(lock);
    recorded_at[*event] = std::chrono::steady_clock::now();
  }
  // The host's time, which says nothing of a GPU's.
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    std::lock_guard held(lock);
    return std::chrono::duration<double, std::milli>(recorded_at[end] - recorded_at[start]).count();
  }
  void block(void* event, const Stream& stream) const override {
    if (event) note(WAIT_EVENT, (int64_t)event, stream.id());
  }
  void destroyEvent(void*, DeviceIndex) const noexcept override {}

  bool queryEvent(void* event) const override { return note_now(QUERY_EVENT, (int64_t)event, 0); }
  bool queryStream(const Stream& stream) const override {
    return note_now(QUERY_STREAM, 0, stream.id());
  }
  void synchronizeEvent(void* event) const override { note_now(SYNC_EVENT, (int64_t)event, 0); }
  void synchronizeStream(const Stream& stream) const override {
    note_now(SYNC_STREAM, 0, stream.id());
  }
  void synchronizeDevice(DeviceIndex) const override { note_now(SYNC_DEVICE, 0, 0); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                 std::optional<Device> device, std::optional<bool>,
                 std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                         std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size, stride, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return device_now; }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return detail::getDefaultCPUGenerator();
  }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard held(lock);
    return pinned.count(data);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  SetAllocator(kCUDA, &device_memory);
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("resize_", at::native::resize_);
  m.impl("set_.source_Storage",
         static_cast<at::Tensor& (*)(at::Tensor&, Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

extern "C" {
int next_note(int64_t* out) {
  std::lock_guard held(lock);
  if (notes.empty()) return 0;
  memcpy(out, notes.front().data(), sizeof notes.front());
  notes.pop_front();
  return 1;
}
void set_note_reader(void (*reader)()) { read_notes = reader; }
int current_stream() { return stream_now; }
void set_stream(int id) { stream_now = id; }
int current_device() { return device_now; }
void set_device(int index) { device_now = index; }
void resize_storage(StorageImpl* storage, int64_t size) {
  at::native::resize_bytes_cpu(storage, size);
}
}
