#include <dlfcn.h>

#include "harness/comm/nccl/collectives.h"
#include "harness/core/error.h"
#include "harness/core/files.h"

namespace gradparity::comm::nccl {
namespace {

std::optional<Path> find_plugin() {
  std::error_code error;
  const Path prefix = std::filesystem::read_symlink("/proc/self/exe", error).parent_path().parent_path();
  if (error) return std::nullopt;
  // The last serves a user's own program that links the engine.
  for (const Path& folder : {prefix / "lib", prefix / GRADPARITY_LIBDIR, Path(GRADPARITY_FULL_LIBDIR)}) {
    if (Path file = folder / "libgradparity_nccl.so"; std::filesystem::exists(file, error)) return file;
  }
  return std::nullopt;
}

}  // namespace

const Plugin& load_plugin() {
  const std::optional<Path> file = find_plugin();
  if (!file) {
    throw Unavailable("this build has no libgradparity_nccl.so; build it where CMake finds the CUDA Toolkit and NCCL");
  }
  // Never closed: CUDA keeps threads and exit handlers.
  void* library = dlopen(file->c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "gradparity_nccl_plugin_3") : nullptr;
  if (entry == nullptr) throw Unavailable("the CUDA and NCCL libraries cannot be loaded: {}", dlerror());
  return *reinterpret_cast<decltype(&gradparity_nccl_plugin_3)>(entry)();
}

std::optional<std::string> library_version() {
  if (!find_plugin()) return std::nullopt;
  try {
    return load_plugin().version();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace gradparity::comm::nccl
