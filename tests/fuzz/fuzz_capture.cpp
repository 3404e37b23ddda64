// Any bytes are refused with an InputError, or are captures that can be inspected and judged.
//
// The input is a reference's safetensors file, then those of a candidate's ranks, with kBetween between them. Blind
// changes would nearly all end at the first parser, so most are made inside a header, which is then packed again.

#include <cstdint>
#include <cstring>
#include <fmt/ranges.h>
#include <random>

#include "harness/core/error.h"
#include "harness/diagnose/inspect.h"
#include "harness/diagnose/judge.h"

using namespace gradparity;
using capture::Capture;

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace {

constexpr std::string_view kBetween = "--next--";

Strings split(const std::uint8_t* data, std::size_t size) {
  std::string_view rest(reinterpret_cast<const char*>(data), size);
  Strings files;
  for (std::size_t end = 0; end != std::string_view::npos;
       rest.remove_prefix(std::min(rest.size(), end + kBetween.size()))) {
    end = rest.find(kBetween);
    files.emplace_back(rest.substr(0, end));
  }
  return files;
}

Json& any_part(Json& json, std::minstd_rand& random) {
  if (!json.is_structured() || json.empty() || random() % 8 == 0) return json;
  return any_part(*std::next(json.begin(), random() % json.size()), random);
}

void mutate_header(Json& header, std::minstd_rand& random) {
  static const Json kValues = Json::parse(R"([null, true, 0, 1, 2, 3, -1, 7, 0.5, 1e300, 4294967296, 36028797018963968,
      "inf", "fp64", "fp32", "bf16", "fp16", "data", "tensor", "sum", "all_reduce", "forward", "loss", "tokens",
      "grad_norm", "microbatch_loss", "microbatch_tokens", "input/x", "activation/x", "grad/head.weight", "grad/x",
      "param/x", "clipped/head.weight", [], {}, [0], [1], [0, 0], [null, 1], ["tp"], {"tp": "sum"}, {"flat": "avg"},
      [{"max_norm": 1, "norm_type": "inf"}, {"max_norm": 0, "norm_key": "loss"}]])");
  static const Strings kFields{"shape",   "offset",  "extent",    "flat_offset", "partial",      "absent",
                               "row_dim", "scale",   "data",      "key",         "skipped",      "aborted",
                               "clips",   "step",    "keys",      "compute",     "overrides",    "microbatch",
                               "sketch",  "squares", "absolutes", "peak",        "nans",         "infinities",
                               "dtype",   "terms",   "added",     "requires",    "contributions"};
  const Json value = random() % 4 == 0 ? any_part(header, random) : kValues[random() % kValues.size()];
  const auto tensors = header.find(random() % 3 == 0 ? "contributions" : "tensors");
  const bool in_entry = tensors != header.end() && random() % 2 == 0;
  Json& part = any_part(in_entry ? *tensors : header, random);
  if (part.is_object()) {
    part[kFields[random() % kFields.size()]] = value;
  } else if (part.is_array() && !part.empty() && random() % 2 == 0) {
    const std::size_t i = random() % part.size();
    random() % 2 == 0 ? part.erase(i) : part.push_back(Json(part[i]));
  } else {
    part = value;
  }
}

std::string mutate_file(const std::string& bytes, unsigned seed) {
  std::minstd_rand random(seed);
  capture::Safetensors file = capture::parse_safetensors(bytes, nullptr, "input");
  if (random() % 4 == 0 && !file.tensors.empty()) {
    // Other values, or the same bytes under another shape.
    capture::Stored& tensor = std::next(file.tensors.begin(), random() % file.tensors.size())->second;
    const std::array<double, 6> values{0, 1, -1, 1e30, NAN, HUGE_VAL};
    const double value = values.at(random() % (is_float(tensor.dtype) ? values.size() : 3));
    const auto filled = std::make_shared<std::vector<std::byte>>(tensor.data, tensor.data + tensor.bytes());
    for (Index i = 0, step = 1 + random() % 3; i < tensor.size(); i += step)
      store(&(*filled)[i * size_of(tensor.dtype)], tensor.dtype, value);
    const std::array<Shape, 4> shapes{tensor.shape, Shape{tensor.size()}, Shape{1, tensor.size()}, Shape{0}};
    tensor = {tensor.dtype, shapes.at(random() % shapes.size()), filled->data(), filled};
  } else {
    Json header = parse_json(file.metadata["gradparity"], "input");
    mutate_header(header, random);
    file.metadata["gradparity"] = dump(header);
  }
  return capture::serialize(file);
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  Strings files = split(data, size);
  // One seed makes the same change in every file, so that the ranks still agree.
  const std::size_t chosen = random() % (2 * files.size());
  const unsigned common = random();
  try {
    for (std::size_t i = 0; i < files.size(); ++i) {
      if (chosen == i || chosen >= files.size() + (i == 0 ? seed % 3 : 0)) files[i] = mutate_file(files[i], common);
    }
  } catch (const InputError&) {
    return LLVMFuzzerMutate(data, size, most);
  }
  const std::string joined = fmt::format("{}", fmt::join(files, kBetween));
  if (joined.size() > most || random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  std::memcpy(data, joined.data(), joined.size());
  return joined.size();
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const Strings files = split(data, size);
  try {
    std::vector<capture::Record> records;
    for (const std::string& bytes : files)
      records.push_back(read_record(capture::parse_safetensors(bytes, nullptr, "input"), "input"));
    const Capture first = Capture::of({records.front()}), rest = Capture::of({records.begin() + 1, records.end()});
    for (Index step : rest.steps()) diagnose::summarize(*rest.step(step));
    diagnose::judge(rest);
    diagnose::judge(first, rest);
    diagnose::judge(rest, first, {.truth = &first, .repeat = &first});
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
