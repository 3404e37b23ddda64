// The safetensors container: read by memory map, and written without copying the tensors.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "harness/core/box.h"
#include "harness/core/dtype.h"
#include "harness/core/files.h"

namespace gradparity::capture {

constexpr std::size_t kMostHeaderBytes = 100'000'000;  // the safetensors library's own limit
constexpr std::size_t kMostTensors = 1'000'000;        // in one file

// A contiguous row-major tensor. `data` need not be aligned, and is valid while `owner` lives.
struct Stored {
  DType dtype = DType::fp32;
  Shape shape;
  const std::byte* data = nullptr;
  std::shared_ptr<const void> owner;

  Index size() const { return elements(shape); }
  std::size_t bytes() const { return size() * size_of(dtype); }
  double operator[](Index i) const { return load(data + i * size_of(dtype), dtype); }
};

struct Safetensors {
  std::map<std::string, Stored> tensors;
  std::map<std::string, std::string> unsupported;  // tensors of a dtype that we lack, with its name
  std::map<std::string, std::string> metadata;
};

// Both throw InputError for a damaged file. A mapped file holds no descriptor open.
Safetensors read_safetensors(const Path& path);

// Also throws InputError unless every byte after the header belongs to exactly one tensor.
Safetensors read_packed_safetensors(const Path& path);
Safetensors parse_safetensors(std::string_view bytes, const std::shared_ptr<const void>& owner,
                              const std::string& source);

// Replaces `path` only by a complete file.
void write_safetensors(const Path& path, const Safetensors& file);
std::string serialize(const Safetensors& file);

}  // namespace gradparity::capture
