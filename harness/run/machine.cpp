#include "harness/run/machine.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <thread>
#include <torch/version.h>

#include "harness/core/launcher.h"
#include "harness/report/outputs.h"
#include "harness/scenario/sources.h"

namespace gradparity::run {
namespace {

comm::Backend choose_backend(const cli::LaunchOptions& options) {
  const bool launched = find_launcher().has_value();
  if (options.backend.empty()) return launched ? comm::Backend::mpi : comm::Backend::threads;
  return *value_named<comm::Backend>(options.backend);
}

void require_cuda() {
  if (!at::detail::getCUDAHooks().hasCUDART()) {
    throw Unavailable(
        "--device cuda: this LibTorch ({}) was built without CUDA; build against a CUDA one, as docs/install.md shows",
        torch_version());
  }
  if (!at::globalContext().hasCUDA()) {
    throw Unavailable(
        "--device cuda: no usable GPU or NVIDIA driver was found; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
}

// The bounds assume that fp32 means fp32, and that a run repeats.
void make_cuda_exact() {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(true, false);
  context.setAllowTF32CuBLAS(false);
  context.setAllowTF32CuDNN(false);
  context.setAllowBF16ReductionCuBLAS(false);
  context.setAllowFP16ReductionCuBLAS(false);
}

}  // namespace

std::string torch_version() { return TORCH_VERSION; }

Machine::Machine(const cli::LaunchOptions& options, std::function<int(const comm::Failure&)> on_fatal)
    : backend_(choose_backend(options)), cores_(at::get_num_threads()) {
  const bool nccl = backend_ == comm::Backend::nccl, cuda = nccl || options.device == "cuda";
  if (nccl && options.device == "cpu") throw InputError("--backend nccl works on GPUs alone; leave out --device cpu");
  if (nccl && options.ordered_sums)
    throw InputError("NCCL chooses its own order of addition; leave out --ordered-sums");
  if (cuda) setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);  // cuBLAS repeats only with a fixed workspace
  world_ = comm::World::open({.backend = backend_,
                              .timeout = std::chrono::duration<double>(options.timeout),
                              .on_fatal = std::move(on_fatal),
                              .ordered_sums = options.ordered_sums});
  if (!cuda) return;
  require_cuda();
  make_cuda_exact();
  device_ = at::Device(at::kCUDA, static_cast<at::DeviceIndex>(world_->local_process() % at::getNumGPUs()));
}

scenario::Scenario Machine::read_scenario(const cli::ScenarioOptions& options) const {
  std::optional<scenario::Scenario> read;
  if (leads()) {
    read = scenario::read_scenario(options.path, {options.layouts, options.precisions, options.faults, options.seed,
                                                  options.layers, options.data, world_->processes()});
  }
  // A report has the user's home folder taken out of its paths.
  if (read && read->model.contains("checkpoint") && read->model["checkpoint"].is_string())
    read->model["checkpoint"] = report::restore_path(read->model["checkpoint"]);
  if (read) read->data.file = report::restore_path(read->data.file);
  std::string bytes = read ? dump(scenario::to_json(*read)) : "";
  world_->share(bytes);
  return read ? std::move(*read)
              : scenario::parse_scenario(parse_json(bytes, options.path), scenario::source_of(options.path));
}

void Machine::use_cores(int ranks, bool large) const {
  // On small tensors threads cost more than they save.
  const int here = threaded() ? ranks : std::min(ranks, world_->local_processes());
  const int share = static_cast<int>(std::thread::hardware_concurrency()) / here;
  at::init_num_threads();
  at::set_num_threads(large ? std::clamp(share, 1, cores_) : 1);
}

void Machine::describe(report::Report& report) const {
  report.versions = report::base_versions();
  report.versions["libtorch"] = torch_version();
  report.backend = name_of(backend_);
  report.device = device_.is_cuda() ? "cuda" : "cpu";
  for (const std::string& backend : comm::describe_backends()) {
    if (!threaded() && backend.starts_with(report.backend)) report.versions["backend"] = backend;
  }
}

}  // namespace gradparity::run
