// Any bytes are refused with an InputError, or are captures that can be inspected, watched and judged.
//
// The input is a reference's safetensors files and then a candidate's, with kBetween between them. The reference has
// the first file, and those after it that name the same `run`. Blind changes would nearly all end at the first parser,
// so most are made inside a header, which is then packed again.

#include <cstdint>
#include <cstring>
#include <fmt/ranges.h>

#include "harness/capture/header_fields.h"
#include "harness/core/error.h"
#include "harness/diagnose/inspect.h"
#include "harness/diagnose/judge.h"
#include "harness/diagnose/sample_judge.h"
#include "mutation.h"

using namespace gradparity;
using capture::Capture;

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

void mutate_header(Json& header, std::minstd_rand& random) {
  static const Json kValues = Json::parse(R"([null, true, 0, 1, 2, 3, -1, 7, 0.5, 1e300, 4294967296, 36028797018963968,
      "inf", "fp64", "fp32", "bf16", "fp16", "data", "tensor", "sum", "all_reduce", "forward", "loss", "tokens",
      "grad_norm", "microbatch_loss", "microbatch_tokens", "input/x", "activation/x", "grad/head.weight", "grad/x",
      "param/x", "clipped/head.weight", [], {}, [0], [1], [0, 0], [null, 1], ["tp"], {"tp": "sum"}, {"flat": "avg"},
      [{"max_norm": 1, "norm_type": "inf"}, {"max_norm": 0, "norm_key": "loss"}], 18446744073709551615,
      "first", "second", "launcher", "sums", "forward_divergence", "missing_wait", "buffer/(beside).x", ["layout"],
      ["gradients"], ["grad/head.weight"], {"code": "interrupted", "text": "x"}, [{"code": "rng", "text": "x"}]])");
  static const Strings kFields = [] {
    Strings names{"shape",         "offset",  "extent",     "flat_offset", "partial", "absent",        "row_dim",
                  "scale",         "data",    "key",        "skipped",     "aborted", "clips",         "step",
                  "keys",          "compute", "overrides",  "microbatch",  "sketch",  "squares",       "absolutes",
                  "peak",          "nans",    "infinities", "dtype",       "terms",   "added",         "requires",
                  "contributions", "run",     "at",         "group",       "cause",   "weights_in_use"};
    const capture::Record record;
    capture::each_plain_field(record, [&](const char* name, const auto&) { names.emplace_back(name); });
    return names;
  }();
  const auto tensors = header.find(random() % 3 == 0 ? "contributions" : "tensors");
  const bool in_entry = tensors != header.end() && random() % 2 == 0;
  const Json value = random() % 4 == 0 ? any_part(header, random) : kValues[random() % kValues.size()];
  change(any_part(in_entry ? *tensors : header, random), kFields[random() % kFields.size()], value, random);
}

// A capture as `Capture::open` would have let it through.
Capture capture_of(std::vector<capture::Record> records) {
  for (const capture::Record& record : records) capture::check_same_run(records[0], record);
  return Capture::of(std::move(records));
}

// Each step as a sample of its own, and then all as one.
void watch(const Capture& run) {
  diagnose::SampleJudge judge({});
  for (Index step : run.steps()) judge.add(Capture::of(run.step(step)->records()));
  if (run.steps().size() > 1) judge.add(run);
  judge.judgement();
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
    const auto is_of_first = [&](const capture::Record& record) { return record.run && record.run == records[0].run; };
    const auto second = std::find_if_not(records.begin() + 1, records.end(), is_of_first);
    const Capture first = capture_of({records.begin(), second}), rest = capture_of({second, records.end()});
    for (Index step : rest.steps()) diagnose::summarize(*rest.step(step));
    diagnose::judge(rest);
    watch(rest);
    diagnose::judge(first, rest);
    diagnose::judge(rest, first, {.truth = &first, .repeat = &first});
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
