#include "harness/capture/safetensors.h"

#include <algorithm>
#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "harness/capture/header_json.h"
#include "harness/core/error.h"
#include "harness/core/fields.h"

namespace gradparity::capture {
namespace {

constexpr std::size_t kLengthBytes = 8;
constexpr std::string_view kRemedy = "copy or write the file again";

// A checkpoint is read as strictly as the official library does. Stored captures may have gaps and share bytes.
enum class Packing : std::uint8_t { any, tight };

Range offsets_of(const Value& entry, std::string_view data) {
  const auto offsets = entry["data_offsets"].items();
  if (offsets.size() != 2) entry["data_offsets"].refuse(fmt::format("not a start and an end; {}", kRemedy));
  const Index begin = offsets[0].integer(0), end = offsets[1].integer(begin);
  if (end > std::ssize(data)) {
    entry["data_offsets"].refuse(
        fmt::format("ends at byte {} of {}, past the end: the file is truncated; {}", end, data.size(), kRemedy));
  }
  return {begin, end};
}

void check_packed(const Value& header, std::string_view data) {
  std::vector<std::tuple<Index, Index, std::string_view>> tensors;
  for (const auto& [name, entry] : header.members()) {
    if (name == "__metadata__") continue;
    const auto [begin, end] = offsets_of(entry, data);
    tensors.emplace_back(begin, end, name);
  }
  std::ranges::sort(tensors);
  Index covered = 0;
  std::string_view previous;
  for (const auto& [begin, end, name] : tensors) {
    if (begin != covered) {
      const std::string problem = begin < covered ? fmt::format("overlaps {}", previous)
                                                  : "leaves a hole of " + counted(begin - covered, "byte");
      header[name]["data_offsets"].refuse(fmt::format("starts at byte {}, which {}; {}", begin, problem, kRemedy));
    }
    covered = end;
    previous = name;
  }
  if (covered == std::ssize(data)) return;
  header.refuse(fmt::format("has {} after its last tensor; {}", counted(data.size() - covered, "byte"), kRemedy));
}

Stored locate(const Value& entry, DType dtype, std::string_view data) {
  Stored tensor{dtype, entry["shape"].shape()};
  const auto [begin, end] = offsets_of(entry, data);
  if (end - begin != tensor.bytes()) {
    entry.refuse(fmt::format("has {} bytes where {} {} needs {}; {}", end - begin, to_string(tensor.shape),
                             name_of(dtype), tensor.bytes(), kRemedy));
  }
  tensor.data = reinterpret_cast<const std::byte*>(data.data()) + begin;
  return tensor;
}

// The header's length and text, then each tensor's bytes. The first part lives in `header`.
std::vector<std::string_view> parts_of(const Safetensors& file, std::string& header) {
  // Widest first and without gaps, which keeps every tensor aligned.
  std::vector<const std::pair<const std::string, Stored>*> order;
  order.reserve(file.tensors.size());
  for (const auto& item : file.tensors) order.push_back(&item);
  std::ranges::stable_sort(order, std::greater{}, [](const auto* item) { return size_of(item->second.dtype); });

  Json table{{"__metadata__", file.metadata}};
  std::vector<std::string_view> parts(1);
  std::size_t at = 0;
  for (const auto* item : order) {
    const Stored& tensor = item->second;
    table[item->first] = {{"dtype", safetensors_name(tensor.dtype)},
                          {"shape", tensor.shape},
                          {"data_offsets", {at, at + tensor.bytes()}}};
    parts.emplace_back(reinterpret_cast<const char*>(tensor.data), tensor.bytes());
    at += tensor.bytes();
  }
  header = std::string(kLengthBytes, '\0') + dump(table);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = header.size() - kLengthBytes;
  std::memcpy(header.data(), &length, kLengthBytes);
  parts[0] = header;
  return parts;
}

Safetensors parse(std::string_view bytes, const std::shared_ptr<const void>& owner, const std::string& source,
                  Packing packing) {
  if (bytes.size() < kLengthBytes) {
    throw InputError("{}: the file is {}; {}", source, bytes.empty() ? "empty" : "truncated", kRemedy);
  }
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  bytes.remove_prefix(kLengthBytes);
  if (length > bytes.size()) {
    throw InputError("{}: the header length {} is past the end: the file is truncated, or not safetensors; {}", source,
                     length, kRemedy);
  }
  if (length > kMostHeaderBytes) {
    throw InputError("{}: the header length {} is past the limit of {} bytes; store fewer tensors", source, length,
                     kMostHeaderBytes);
  }
  const auto tree = parse_header(bytes.substr(0, length), source, "header");
  const Value header(*tree);
  if (header.size() > kMostTensors) {
    throw InputError("{}: more than the limit of {} tensors; store fewer", source, kMostTensors);
  }
  Safetensors file;
  for (const auto& [name, entry] : header.members()) {
    if (name == "__metadata__") {
      for (const auto& [key, value] : entry.members()) file.metadata.emplace(key, value.text());
    } else if (const auto dtype = parse_dtype(entry["dtype"].text())) {
      file.tensors.emplace_hint(file.tensors.end(), name, locate(entry, *dtype, bytes.substr(length)))->second.owner =
          owner;
    } else {
      file.unsupported.emplace(name, entry["dtype"].text());
    }
  }
  if (packing == Packing::tight) check_packed(header, bytes.substr(length));
  return file;
}

Safetensors read(const Path& path, Packing packing) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status{};
  if (file < 0 || fstat(file, &status) != 0 || !S_ISREG(status.st_mode)) {
    const std::string reason = file < 0 ? std::generic_category().message(errno) : "not a regular file";
    if (file >= 0) close(file);
    throw InputError("{}: cannot read it: {}; check the path", path.string(), reason);
  }
  const std::size_t size = status.st_size;
  void* start = size == 0 ? nullptr : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  const int error = errno;
  close(file);
  if (start == MAP_FAILED) {
    throw Unavailable("{}: cannot map it: {}; raise vm.max_map_count or the address space limit", path.string(),
                      std::generic_category().message(error));
  }
  const std::shared_ptr<void> mapping(start, [size](void* mapped) {
    if (mapped != nullptr) munmap(mapped, size);
  });
  return parse({static_cast<const char*>(start), size}, mapping, path.string(), packing);
}

}  // namespace

Safetensors parse_safetensors(std::string_view bytes, const std::shared_ptr<const void>& owner,
                              const std::string& source) {
  return parse(bytes, owner, source, Packing::any);
}

Safetensors read_safetensors(const Path& path) { return read(path, Packing::any); }
Safetensors read_packed_safetensors(const Path& path) { return read(path, Packing::tight); }

void write_safetensors(const Path& path, const Safetensors& file) {
  std::string header;
  write_file(path, parts_of(file, header));
}

std::string serialize(const Safetensors& file) {
  std::string header, bytes;
  const auto parts = parts_of(file, header);
  std::size_t total = 0;
  for (std::string_view part : parts) total += part.size();
  bytes.reserve(total);
  for (std::string_view part : parts) bytes += part;
  return bytes;
}

}  // namespace gradparity::capture
