#include "harness/core/error.h"
#include "harness/scenario/sources.h"
#include "reference/checkpoint.h"

namespace gradparity::reference {
namespace {

constexpr std::size_t kMostBytes = std::size_t{64} << 20;
constexpr const char* kRemedy =
    "make a file of token ids from text with: python -m gradparity.tokens MODEL TEXT OUT.json";

Json read_json(const Path& file) {
  const std::string text = read_file(file, kMostBytes);
  try {
    return parse_written_json(text, file.string());
  } catch (const InputError& error) {
    throw InputError("{}, or {}", error.what(), kRemedy);
  }
}

void append_ids(const Json& list, const Path& file, Index vocab, Shape& ids) {
  for (const Json& item : list) {
    if (item.is_array()) {
      append_ids(item, file, vocab, ids);
    } else if (item.is_number() && item >= 0 && item < vocab && item == item.get<Index>()) {
      ids.push_back(item);
    } else {
      throw InputError("{}: token {} is {}, and this model's ids are the whole numbers from 0 to {}; {}", file.string(),
                       ids.size(), dump(item).substr(0, 60), vocab - 1, kRemedy);
    }
  }
}

}  // namespace

TokenRows read_token_rows(const scenario::Scenario& scenario, Index vocab) {
  const scenario::Data& data = scenario.data;
  const auto file = scenario::find_input(scenario, data.file);
  if (!file)
    throw InputError("{}: data.file: there is no {}; check the path, or {}", scenario.where(), data.file, kRemedy);
  const Json json = read_json(*file);
  const Json& list = json.contains("input_ids") ? json["input_ids"] : json;
  if (!list.is_array())
    throw InputError("{}: it holds no list of ids, nor one under \"input_ids\"; {}", file->string(), kRemedy);
  Shape ids;
  append_ids(list, *file, vocab, ids);

  const Index rows = scenario.train.steps * data.batch, count = std::ssize(ids), wanted = rows * data.sequence + 1;
  if (count < data.sequence + rows) {
    throw InputError("{}: {} cannot fill {} of {} positions; give a longer text, best of {} tokens or more",
                     file->string(), counted(count, "token"), counted(rows, "sample"), data.sequence, wanted);
  }
  const Index stride = count >= wanted ? data.sequence : (count - data.sequence - 1) / (rows - 1);
  return {at::tensor(ids, at::kLong)
              .as_strided({scenario.train.steps, data.batch, data.sequence + 1}, {data.batch * stride, stride, 1}),
          *file,
          count >= wanted ? ""
                          : fmt::format("the samples overlap, since the data has {} tokens of the {} that they take",
                                        count, wanted)};
}

}  // namespace gradparity::reference
