#include "harness/comm/nccl/plugin.h"

#include <bit>
#include <cuda_runtime_api.h>
#include <fmt/format.h>
#include <nccl.h>
#include <optional>

namespace gradparity::comm::nccl {
namespace {

void check(cudaError_t result, const char* call) {
  if (result != cudaSuccess) throw std::runtime_error(fmt::format("{}: {}", call, cudaGetErrorString(result)));
}

// A non-blocking communicator may answer any call with ncclInProgress.
void check(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  throw std::runtime_error(
      fmt::format("{}: {}{}{}", call, ncclGetErrorString(result), detail.empty() ? "" : "; ", detail));
}

std::optional<ncclDataType_t> native_type(DType type) {
  switch (type) {
    case DType::fp64: return ncclFloat64;
    case DType::fp32: return ncclFloat32;
    case DType::bf16: return ncclBfloat16;
    case DType::fp16: return ncclFloat16;
    case DType::i64: return ncclInt64;
    case DType::i32: return ncclInt32;
    case DType::i8: return ncclInt8;
    case DType::u64: return ncclUint64;
    case DType::u32: return ncclUint32;
    case DType::u8: return ncclUint8;
    default: return std::nullopt;
  }
}

// The count and the type. What NCCL has no type for travels as bytes.
std::pair<std::size_t, ncclDataType_t> on_the_wire(const Buffer& values) {
  const std::optional<ncclDataType_t> native = native_type(values.dtype);
  return {native ? values.count : bytes_of(values), native.value_or(ncclUint8)};
}

ncclRedOp_t native_op(Reduce how) {
  return std::array{ncclSum, ncclAvg, ncclMax, ncclMin}.at(static_cast<std::size_t>(how));
}

class NcclGroup final : public DeviceGroup {
 public:
  NcclGroup() = default;
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;

  // Unlike ncclCommDestroy, this waits for no peer. After a healthy run nothing is under way, so nothing is lost.
  ~NcclGroup() override {
    if (comm_ != nullptr) ncclCommAbort(comm_);
  }

  void connect(const UniqueId& id, int ranks, int index) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // only then can a call that waits for a dead peer be aborted
    check(ncclCommInitRankConfig(&comm_, ranks, std::bit_cast<ncclUniqueId>(id), index, &config),
          "ncclCommInitRankConfig");
  }

  void start(const Operation& o) override {
    if (!native_type(o.input.dtype) && (o.op == Op::all_reduce || o.op == Op::reduce_scatter)) {
      throw std::runtime_error(fmt::format("the nccl back end cannot reduce {}", name_of(o.input.dtype)));
    }
    const auto [count, type] = on_the_wire(o.input);
    auto* const stream = static_cast<cudaStream_t>(o.stream);
    stream_ = stream;
    if (count == 0) return;
    void *in = o.input.data, *out = o.output.data;
    switch (o.op) {
      case Op::all_reduce:
        return check(ncclAllReduce(in, out, count, type, native_op(o.how), comm_, stream), "ncclAllReduce");
      case Op::reduce_scatter:
        return check(ncclReduceScatter(in, out, o.output.count, type, native_op(o.how), comm_, stream),
                     "ncclReduceScatter");
      case Op::all_gather: return check(ncclAllGather(in, out, count, type, comm_, stream), "ncclAllGather");
      case Op::barrier: return;  // the ranks have met on the host
    }
  }

  bool idle() override {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
    check(state, "NCCL");
    // Until NCCL has left this state its kernel may not be on the stream, and an empty stream would prove nothing.
    if (state == ncclInProgress) return false;
    if (!stream_) return true;
    const cudaError_t result = cudaStreamQuery(*stream_);
    if (result == cudaErrorNotReady) return false;
    check(result, "cudaStreamQuery");
    return true;
  }

  // Sends and receives make progress together only inside one group, which must be closed even after an error.
  void start_exchange(const Exchange& exchange) override {
    stream_ = static_cast<cudaStream_t>(exchange.stream);
    check(ncclGroupStart(), "ncclGroupStart");
    try {
      // Both ends know that a part is empty, so both leave it out.
      for (const auto& [peer, values] : exchange.sends) {
        const auto [count, type] = on_the_wire(values);
        if (count != 0) check(ncclSend(values.data, count, type, peer, comm_, *stream_), "ncclSend");
      }
      for (const auto& [peer, values] : exchange.receives) {
        const auto [count, type] = on_the_wire(values);
        if (count != 0) check(ncclRecv(values.data, count, type, peer, comm_, *stream_), "ncclRecv");
      }
    } catch (...) {
      ncclGroupEnd();
      throw;
    }
    check(ncclGroupEnd(), "ncclGroupEnd");
  }

 private:
  ncclComm_t comm_ = nullptr;
  std::optional<cudaStream_t> stream_;  // of the last operation; null is the default stream
};

// With non-blocking communicators, 2.23 to 2.25 crash when one is made after a collective on another, and 2.26 can
// hang.
void refuse_faulty_release() {
  int code = 0;
  check(ncclGetVersion(&code), "ncclGetVersion");
  if (code < NCCL_VERSION(2, 23, 0) || code >= NCCL_VERSION(2, 27, 0)) return;
  throw std::runtime_error(
      fmt::format("NCCL 2.{}.{} is loaded, and releases 2.23 to 2.26 crash or hang with non-blocking communicators. "
                  "Use NCCL 2.27 or later, or --backend mpi --device cuda",
                  code / 100 % 100, code % 100));
}

class NcclPlugin final : public Plugin {
 public:
  std::string version() const override {
    int code = 0;
    check(ncclGetVersion(&code), "ncclGetVersion");
    return fmt::format("NCCL {}.{}.{}, CUDA {}.{}", code / 10000, code / 100 % 100, code % 100, CUDART_VERSION / 1000,
                       CUDART_VERSION % 1000 / 10);
  }

  int count_devices() const override {
    int driver = 0, count = 0;
    check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
    if (driver == 0) throw std::runtime_error("no NVIDIA driver is installed, so there is no GPU to use");
    check(cudaGetDeviceCount(&count), "no GPU can be used");
    refuse_faulty_release();
    return count;
  }

  void use_device(int index) const override { check(cudaSetDevice(index), "cudaSetDevice"); }

  UniqueId new_id() const override {
    ncclUniqueId id{};
    check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    return std::bit_cast<UniqueId>(id);
  }

  std::unique_ptr<DeviceGroup> connect(const UniqueId& id, int ranks, int index) const override {
    auto device_group = std::make_unique<NcclGroup>();
    device_group->connect(id, ranks, index);
    return device_group;
  }

  void copy(const Buffer& from, const Buffer& to, void* stream) const override {
    if (from.count == 0 || from.data == to.data) return;
    check(cudaMemcpyAsync(to.data, from.data, bytes_of(from), cudaMemcpyDeviceToDevice,
                          static_cast<cudaStream_t>(stream)),
          "cudaMemcpyAsync");
  }
};

}  // namespace

const Plugin* gradparity_nccl_plugin_3() {
  static const NcclPlugin plugin;
  return &plugin;
}

}  // namespace gradparity::comm::nccl
