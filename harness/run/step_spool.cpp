#include "harness/run/step_spool.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness/core/error.h"

namespace gradparity::run {
namespace {

constexpr const char* kSource = "a step saved in the temporary folder";

[[noreturn]] void refuse() {
  const std::string reason = std::generic_category().message(errno);
  throw Unavailable(
      "{}: cannot keep the steps of this run there: {}; set TMPDIR to a folder with room, or lower train.steps",
      spool_folder().string(), reason);
}

std::shared_ptr<std::FILE> nameless_file() {
  std::string name = spool_folder() / "gradparity-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) refuse();
  unlink(name.c_str());
  return {fdopen(descriptor, "w+"), [](std::FILE* file) { std::fclose(file); }};
}

capture::Safetensors map_part(std::FILE* file, std::size_t start, std::size_t size) {
  void* bytes = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file), static_cast<off_t>(start));
  if (bytes == MAP_FAILED) refuse();
  const std::shared_ptr<void> mapping(bytes, [size](void* mapped) { munmap(mapped, size); });
  return capture::parse_safetensors({static_cast<const char*>(bytes), size}, mapping, kSource);
}

}  // namespace

Path spool_folder() {
  std::error_code error;
  Path folder = std::filesystem::temp_directory_path(error);
  if (error) throw InputError("TMPDIR: {}; set it to a folder with room for the steps of this run", error.message());
  return folder;
}

StepSpool::Item StepSpool::put(capture::Safetensors file) {
  if (!on_disk_) return [file = std::move(file)] { return file; };
  if (!file_) file_ = nameless_file();
  const std::string bytes = capture::serialize(file);
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t start = (length_ + page - 1) / page * page, size = bytes.size();
  if (fseeko(file_.get(), static_cast<off_t>(start), SEEK_SET) != 0 ||
      std::fwrite(bytes.data(), 1, size, file_.get()) != size || std::fflush(file_.get()) != 0)
    refuse();
  length_ = start + size;
  return [kept = file_, start, size] { return map_part(kept.get(), start, size); };
}

void StepSpool::put(const std::shared_ptr<const capture::Step>& step, capture::Capture& into) {
  if (!on_disk_) return into.add(step);
  std::vector<Item> ranks;
  for (const capture::Record& record : step->records()) ranks.push_back(put(to_safetensors(record)));
  into.add(step->number(), [ranks] {
    std::vector<capture::Record> records;
    records.reserve(ranks.size());
    for (const Item& item : ranks) records.push_back(read_record(item(), kSource));
    return std::make_shared<const capture::Step>(std::move(records));
  });
}

}  // namespace gradparity::run
