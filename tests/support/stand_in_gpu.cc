// Two devices of type "GPU" in the host's memory. TensorFlow places, partitions and copies as for real ones, and CPU
// kernels compute. They run no XLA and no NCCL. `take_events` gives a line for each copy and sync since its last call.
// `stand_in_gpu.py` builds this file and preloads it.
#define EIGEN_USE_THREADS
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include "tensorflow/core/common_runtime/local_device.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/tensor.pb.h"
#include "tensorflow/core/public/session_options.h"
static std::mutex mu;
static std::string events;
static void note(const std::string& s) {
  std::lock_guard<std::mutex> l(mu);
  events += s + "\n";
}
extern "C" const char* take_events() {
  static std::string out;
  std::lock_guard<std::mutex> l(mu);
  out.swap(events);
  events.clear();
  return out.c_str();
}
namespace tensorflow {
static void copy(const Tensor* a, Tensor* b) {
  if (a->TotalBytes()) memcpy(b->data(), a->data(), a->TotalBytes());
}
struct GPUUtil {
  static void DeviceToDeviceCopy(DeviceContext*, DeviceContext*, Device*, Device*, AllocatorAttributes,
                                 AllocatorAttributes, const Tensor*, Tensor*, int, StatusCallback);
};
void GPUUtil::DeviceToDeviceCopy(DeviceContext*, DeviceContext*, Device* s, Device* d, AllocatorAttributes,
                                 AllocatorAttributes, const Tensor* a, Tensor* b, int, StatusCallback done) {
  note("D2D " + std::to_string(a->TotalBytes()));
  copy(a, b);
  done(absl::OkStatus());
}
struct Ctx : DeviceContext {
  void CopyCPUTensorToDevice(const Tensor* a, Device*, Tensor* b, StatusCallback done, bool) const override {
    note("H2D " + std::to_string(a->TotalBytes()) + " " + DataTypeString(a->dtype()));
    copy(a, b);
    done(absl::OkStatus());
  }
  void CopyDeviceTensorToCPU(const Tensor* a, absl::string_view n, Device*, Tensor* b, StatusCallback done) override {
    note("D2H " + std::to_string(a->TotalBytes()) + " " + DataTypeString(a->dtype()) + " " + std::string(n));
    copy(a, b);
    done(absl::OkStatus());
  }
  void CopyTensorInSameDevice(const Tensor* a, Device*, Tensor* b, StatusCallback done) const override {
    copy(a, b);
    done(absl::OkStatus());
  }
};
struct Fake : LocalDevice {
  Ctx* ctx = new Ctx;
  AcceleratorDeviceInfo info;
  std::mutex m;
  std::map<std::pair<void*, std::string>, OpKernel*> cache;
  Fake(const SessionOptions& o, const std::string& n)
      : LocalDevice(
            o, Device::BuildDeviceAttributes(n, DeviceType("GPU"), Bytes(16LL << 30), DeviceLocality(), "stand-in")) {
    info.default_context = ctx;
    set_tensorflow_accelerator_device_info(&info);
  }
  absl::Status Sync() override {
    note("SYNC");
    return absl::OkStatus();
  }
  Allocator* GetAllocator(AllocatorAttributes) override { return cpu_allocator(); }
  absl::Status TryGetDeviceContext(DeviceContext** c) override {
    ctx->Ref();
    *c = ctx;
    return absl::OkStatus();
  }
  absl::Status MakeTensorFromProto(const TensorProto& p, const AllocatorAttributes, Tensor* t) override {
    Tensor x(p.dtype());
    if (!x.FromProto(cpu_allocator(), p)) return absl::InternalError("proto");
    *t = x;
    return absl::OkStatus();
  }
  void CopyTensorInSameDevice(const Tensor* a, Tensor* b, const DeviceContext*, StatusCallback done) override {
    copy(a, b);
    done(absl::OkStatus());
  }
  OpKernel* Cpu(OpKernel* k) {
    static const std::set<std::string> own = {"If",
                                              "StatelessIf",
                                              "While",
                                              "StatelessWhile",
                                              "Case",
                                              "StatelessCase",
                                              "PartitionedCall",
                                              "StatefulPartitionedCall",
                                              "Const",
                                              "HostConst",
                                              "VarHandleOp",
                                              "Switch",
                                              "Merge",
                                              "Enter",
                                              "Exit",
                                              "NextIteration",
                                              "LoopCond",
                                              "Identity",
                                              "IdentityN",
                                              "NoOp",
                                              "RemoteCall",
                                              "ReadVariableOp",
                                              "FakeParam",
                                              "OptionalFromValue",
                                              "OptionalGetValue",
                                              "OptionalNone",
                                              "OptionalHasValue"};
    const std::string& t = k->type_string();
    if (own.count(t) || (t[0] == '_' && t.rfind("_Fused", 0) != 0) || t.find("Iterator") != std::string::npos ||
        t.find("Dataset") != std::string::npos)
      return k;
    std::lock_guard<std::mutex> l(m);
    auto key = std::make_pair((void*)k, SummarizeNodeDef(k->def()));
    auto it = cache.find(key);
    if (it == cache.end()) {
      absl::Status s;
      NodeDef d = k->def();
      auto c = CreateOpKernel(DeviceType("CPU"), this, cpu_allocator(), d, 2000, &s);
      if (!s.ok()) note("NOCPU " + t);
      it = cache.emplace(key, s.ok() ? c.release() : nullptr).first;
    }
    return it->second ? it->second : k;
  }
  void Compute(OpKernel* k, OpKernelContext* c) override { Cpu(k)->Compute(c); }
  void ComputeAsync(AsyncOpKernel* k, OpKernelContext* c, AsyncOpKernel::DoneCallback done) override {
    OpKernel* u = Cpu(k);
    if (u->AsAsync())
      u->AsAsync()->ComputeAsync(c, std::move(done));
    else {
      u->Compute(c);
      done();
    }
  }
};
struct Factory : DeviceFactory {
  absl::Status ListPhysicalDevices(std::vector<std::string>* d) override {
    for (int i = 0; i < 2; i++) d->push_back("/physical_device:GPU:" + std::to_string(i));
    return absl::OkStatus();
  }
  absl::Status CreateDevices(const SessionOptions& o, const std::string& p,
                             std::vector<std::unique_ptr<Device>>* d) override {
    for (int i = 0; i < 2; i++) d->emplace_back(new Fake(o, p + "/device:GPU:" + std::to_string(i)));
    return absl::OkStatus();
  }
};
static bool registered =
    (DeviceFactory::Register("GPU", std::unique_ptr<DeviceFactory>(new Factory), 300, false), true);
}  // namespace tensorflow
