#include <algorithm>
#include <fmt/ranges.h>
#include <limits>

#include "harness/capture/header_fields.h"
#include "harness/capture/header_json.h"
#include "harness/capture/record.h"
#include "harness/capture/sketch.h"
#include "harness/core/error.h"
#include "harness/core/fields.h"

namespace gradparity::capture {
namespace {

constexpr double kLargest = std::numeric_limits<double>::max();

bool known(std::string_view key, const std::vector<Clip>& clips) {
  if (std::ranges::find(clips, key, &Clip::norm_key) != clips.end()) return true;
  const Kind of = kind(key);
  return of < Kind::argument && is_nameless(of) != (key.find('/') != std::string_view::npos);
}

std::optional<DType> read_float_type(const Value& value) {
  if (!value) return std::nullopt;
  const auto type = parse_dtype(value.string());
  if (!type || !is_float(*type)) value.refuse("unknown precision; give fp64, fp32, bf16 or fp16");
  return type;
}

PrecisionOverride read_override(const std::string& pattern, const Value& value) {
  if (value.is_string()) return {pattern, read_float_type(value)};
  return {pattern, read_float_type(value["compute"]), read_float_type(value["reduce"]),
          read_float_type(value["master"])};
}

Precision read_precision(const Value& value) {
  Precision precision{.compute = read_float_type(value["compute"]),
                      .reduce = read_float_type(value["reduce"]),
                      .master = read_float_type(value["master"]),
                      .floor = read_float_type(value["floor"]),
                      .accumulate = read_float_type(value["accumulate"]),
                      .tf32 = value["tf32"].boolean_or(false),
                      .float8 = value["float8"].boolean_or(false)};
  const Value overrides = value["overrides"];
  if (overrides.is_array()) {
    for (const Value& item : overrides.items()) {
      const Value pattern = item["module"] ? item["module"] : item["modules"] ? item["modules"] : item["pattern"];
      if (!pattern) item["module"].refuse("missing; give the pattern of the modules");
      for (const std::string& text : pattern.strings()) precision.overrides.push_back(read_override(text, item));
    }
  } else {
    for (const auto& [key, item] : overrides.members())
      precision.overrides.push_back(read_override(std::string(key), item));
  }
  return precision;
}

void read_mesh(const Value& header, Record& record) {
  const Index world = header["world_size"].integer(1, kMostRanks);
  record.rank = static_cast<int>(header["rank"].integer(0, world - 1));
  if (header["mesh"].size() > kMostAxes) header["mesh"].refuse(fmt::format("give at most {} axes", kMostAxes));
  Index ranks = 1;
  for (const Value& item : header["mesh"].items()) {
    const std::string name = item["name"].string(), role = item["role"].string();
    const auto known = role == "expert" ? Role::data : value_named<Role>(role);
    if (!known) {
      item["role"].refuse(
          fmt::format("the role \"{}\" is not supported; give {} or expert", role, fmt::join(names_of(Role{}), ", ")));
    }
    if (record.mesh.find(name)) item["name"].refuse(fmt::format("\"{}\" names two axes; give each its own name", name));
    const int size = static_cast<int>(item["size"].integer(1, kMostRanks));
    record.mesh.axes.push_back({name, *known, size, role == "expert" || item["experts"].json() == true});
    record.place.push_back(static_cast<int>(item["index"].integer(0, size - 1)));
    ranks = std::min<Index>(ranks * size, kMostRanks + 1);
  }
  if (ranks != world) {
    header["mesh"].refuse(fmt::format("its sizes ({}) do not multiply to the world_size {}; list every axis",
                                      record.mesh.describe(), world));
  }
}

double read_unbounded(const Value& value, double least) {
  const bool infinite = value.is_string() && !value.choice({"inf", "infinity"}).empty();
  return infinite ? std::numeric_limits<double>::infinity() : value.number(least, kLargest);
}

std::vector<Clip> read_clips(const Value& header) {
  std::vector<Clip> clips;
  for (const Value& item : header["clips"].items()) {
    clips.push_back({.keys = item["keys"].strings(),
                     .norm_type = item["norm_type"] ? read_unbounded(item["norm_type"], 0.01) : 2,
                     .max_norm = read_unbounded(item["max_norm"], 0),
                     .norm_key = item["norm_key"].string_or("grad_norm")});
  }
  if (clips.empty() && header["max_norm"]) clips.push_back({.max_norm = read_unbounded(header["max_norm"], 0)});
  return clips;
}

Collective read_collective(const Value& item, const Mesh& mesh) {
  Collective call{.op = item["op"].string(),
                  .reduce = item["reduce"].string_or(""),
                  .dtype = parse_dtype(item["dtype"].string_or("")),
                  .axes = item["axes"].strings(),
                  .phase = item["phase"].string_or(""),
                  .keys = item["keys"].strings()};
  if (item["elements"]) call.elements = item["elements"].integer(0);
  if (item["microbatch"]) call.microbatch = item["microbatch"].integer(-1, std::numeric_limits<int>::max());
  if (is_transfer(call) && item["peer"]) call.peer = item["peer"].integer(0, mesh.size() - 1);
  if (item["at"].is_string()) call.at = item["at"].string();
  if (item["group"].is_count()) call.group = item["group"].integer(0, kMostRanks);
  return call;
}

// One number per dimension, where a missing list or a null in it leaves the fallback, as does the dimension `skipped`.
Shape per_dimension(const Value& list, Shape fallback, std::optional<int> skipped = std::nullopt) {
  if (!list) return fallback;
  const auto items = list.items();
  if (items.size() != fallback.size()) {
    list.refuse(fmt::format("has {} for {}; give one per dimension", counted(items.size(), "number"),
                            counted(fallback.size(), "dimension")));
  }
  for (int d = 0; d < std::ssize(items); ++d) {
    if (d != skipped) fallback[d] = items[d].integer_or(fallback[d], 0, Index{1} << 56);
  }
  return fallback;
}

// A rank's rows are later stacked on those of other ranks, which must not overflow either.
constexpr Index kMostRowElements = Index{1} << 40;

void place_rows(const Value& item, Entry& entry) {
  const Shape& stored = entry.stored.shape;
  if (!stored.empty() && (item["row_dim"] || !item.contains("row_dim"))) {
    const Index dim = item["row_dim"].integer_or(0, -std::ssize(stored), std::ssize(stored) - 1);
    entry.row_dim = static_cast<int>(dim < 0 ? dim + std::ssize(stored) : dim);
  }
  entry.shape = per_dimension(item["shape"], stored, entry.row_dim);
  entry.box = {per_dimension(item["offset"], Shape(stored.size(), 0), entry.row_dim), stored};
  if (checked_elements(entry.shape).value_or(Value::kLargest) > kMostRowElements) {
    item["shape"].refuse(fmt::format("{} overflows; give the real sizes", to_string(entry.shape)));
  }
  if (!entry.row_dim || !item["offset"]) return;
  const Value first = item["offset"].items()[*entry.row_dim];
  if (first.is_count()) entry.row_offset = first.integer(0);
}

void place_block(const Value& item, Entry& entry) {
  const Value shape = item["shape"];
  entry.shape = shape ? shape.shape() : entry.stored.shape;
  entry.box = Box::whole(entry.shape);
  if (entry.empty()) return;
  entry.box.offset = per_dimension(item["offset"], std::move(entry.box.offset));
  if (item["flat_offset"]) {
    entry.box.extent = per_dimension(item["extent"], entry.shape);
    if (!checked_elements(entry.box.extent)) item["extent"].refuse("overflows; give the real sizes");
    const Index begin = item["flat_offset"].integer(0, Index{1} << 56);
    entry.flat = Range{begin, begin + entry.stored.size()};
    if (entry.flat->end > entry.box.size()) {
      item["flat_offset"].refuse(fmt::format("the range {} to {} of {} lies outside its {} elements; leave out padding",
                                             begin, entry.flat->end, entry.key, entry.box.size()));
    }
  } else if (entry.stored.shape.size() == entry.shape.size()) {
    entry.box.extent = entry.stored.shape;
  } else if (entry.stored.size() != 1 || entry.box.size() != 1) {
    item["shape"].refuse(fmt::format("{} is stored as {}, which is no block of {}; give flat_offset for a flat range",
                                     entry.key, to_string(entry.stored.shape), to_string(entry.shape)));
  }
}

Entry read_entry(const Value& item, const Safetensors& file, const Mesh& mesh, const Value* sketch) {
  Entry entry{.key = item["key"].string(), .absent = item["absent"].boolean_or(false)};
  if (!entry.absent) {
    const std::string name = item["data"].string_or(entry.key);
    if (const auto odd = file.unsupported.find(name); odd != file.unsupported.end()) {
      item.refuse(fmt::format("{} has the unknown dtype {}; store it as a real type", name, odd->second));
    }
    const auto found = file.tensors.find(name);
    if (found == file.tensors.end()) {
      item.refuse(fmt::format("the file holds no tensor \"{}\"; store it, or mark the entry absent", name));
    }
    entry.stored = found->second;
    if (sketch != nullptr) read_sketch(*sketch, entry);
  }
  if (!has_rows(kind(entry.key)) || item["flat_offset"]) {
    place_block(item, entry);
  } else if (!entry.empty()) {
    place_rows(item, entry);
  }
  for (std::size_t d = 0; d < entry.shape.size() && !entry.empty(); ++d) {
    if (entry.box.offset[d] + entry.box.extent[d] <= entry.shape[d]) continue;
    item.refuse(
        fmt::format("the block {} at offset {} lies outside {} of shape {}; correct the offset, and leave out padding",
                    to_string(entry.box.extent), to_string(entry.box.offset), entry.key, to_string(entry.shape)));
  }
  for (const std::string& axis : item["partial"].keys()) {
    const Value how = item["partial"][axis];
    if (!mesh.find(axis))
      how.refuse(fmt::format("no such axis in the mesh ({}); name one of its axes", mesh.describe()));
    entry.partial[axis] = *value_named<Partial>(how.choice(names_of(Partial{})));
  }
  entry.scale = item["scale"].number_or(1, -kLargest, kLargest);
  return entry;
}

std::vector<Contribution> read_contributions(const Value& list, const Safetensors& file, const Mesh& mesh) {
  constexpr Index kMost = std::numeric_limits<int>::max();
  std::vector<Contribution> all;
  all.reserve(list.size());
  for (const Value& item : list.items()) {
    const std::string key = item["key"].string();
    if (kind(key) != Kind::grad || !known(key, {})) item["key"].refuse("is no gradient's; give grad/NAME");
    if (item["absent"].boolean_or(false)) item["absent"].refuse("a contribution cannot be; leave it out of the list");
    const Value sketch = item[kSketch];
    all.push_back({read_entry(item, file, mesh, &sketch), static_cast<int>(item["microbatch"].integer(0, kMost)),
                   item["terms"].integer_or(1, 1, kMost), item["added"].integer_or(0, 0, kMost)});
    if (all.back().entry.scale == 0) item["scale"].refuse("is 0; give the inverse of the loss scale");
    check_sketch(sketch, all.back().entry, all.back().terms);
  }
  return all;
}

// A writer's own field of this name is told from ours by its form.
std::vector<Flips> read_routing(const Value& list) {
  constexpr Index kMost = std::numeric_limits<int>::max();
  std::vector<Flips> all;
  if (!list.is_array() || list.size() == 0 || !list.items()[0].contains("flips")) return all;
  for (const Value& item : list.items()) {
    all.push_back({item["module"].string(), item["tokens"].integer(0), item["flips"].integer(0),
                   item["gap"] ? read_unbounded(item["gap"], 0) : 0,
                   static_cast<int>(item["own"].integer_or(0, 0, kMost)),
                   static_cast<int>(item["taken"].integer_or(0, 0, kMost))});
  }
  return all;
}

// Keeps steps and counts small enough to be converted, and to have an offset added. No real one comes near.
template <class Whole>
void clamp_to(Json& number) {
  constexpr Whole kMost = std::numeric_limits<Whole>::max() / 2;
  if (number.is_number() && !(std::abs(number.get<double>()) <= static_cast<double>(kMost)))
    number = number.get<double>() < 0 ? -kMost : kMost;
}

template <class Whole>
void clamp_in_each(Json& list, const char* name) {
  for (Json& item : list) {
    if (item.contains(name)) clamp_to<Whole>(item[name]);
  }
}

// Writers are free to add fields of their own, so one that has a name of ours and another type is skipped.
template <class T>
std::optional<T> if_it_fits(Json json) {
  if (json.is_null() || (std::is_same_v<T, Index> && !json.is_number_unsigned())) return std::nullopt;
  if constexpr (std::is_same_v<T, Index>) {
    clamp_to<Index>(json);
  } else if constexpr (std::is_same_v<T, std::vector<Audit>>) {
    clamp_in_each<Index>(json, "step");
  } else if constexpr (std::is_same_v<T, std::vector<Microbatch>>) {
    for (const char* name : {"data_rank", "microbatch"}) clamp_in_each<int>(json, name);
  }
  try {
    return json.get<T>();
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

template <class T>
void take(const Json& json, T& member) {
  if constexpr (requires { member.has_value(); }) {
    member = if_it_fits<typename T::value_type>(json);
  } else {
    member = if_it_fits<T>(json).value_or(T{});
  }
}

}  // namespace

Record read_record(const Safetensors& file, const std::string& source) {
  const auto text = file.metadata.find("gradparity");
  if (text == file.metadata.end()) {
    throw InputError("{}: its metadata has no \"gradparity\" key, so it is no capture; record the run again", source);
  }
  const auto tree = parse_header(text->second, source, "metadata");
  const Value header(*tree);
  if (const Index format = header["format"].integer(1); format > kFormat) {
    header["format"].refuse(
        fmt::format("{} is newer than format {}, which this version reads; upgrade gradparity", format, kFormat));
  }
  const Strings needed = header["requires"].strings();
  for (const std::string& feature : needed) {
    if (feature == kSketch) continue;
    header["requires"].refuse(fmt::format("this version lacks the feature \"{}\"; upgrade gradparity", feature));
  }
  // A writer's own field of one of these names is told from ours by its form.
  const Value listed = header["contributions"];
  const bool contributes =
      listed.is_array() && (listed.size() == 0 ? bool(header[kSketch]) : listed.items()[0].contains("key"));
  const bool has_sketches = !needed.empty() || contributes || header[kSketch].contains("samples");
  if (has_sketches) check_sketching(header[kSketch]);
  Record record{.step = header["step"].integer(0, Index{1} << 56),
                .precision = read_precision(header["precision"]),
                .clips = read_clips(header),
                .skipped = header["skipped"].boolean_or(false),
                .copied = header["copied"].strings(),
                .optimizers = header["optimizers"].json(),
                .source = source};
  read_mesh(header, record);
  each_plain_field(record, [&](const char* name, auto& member) { take(header[name].json(), member); });
  record.weights_in_use = parse_dtype(if_it_fits<std::string>(header["weights_in_use"].json()).value_or(""));
  std::map<std::string, Strings> classes;
  take(header["classes"].json(), classes);
  for (const auto& [name, modules] : classes) {
    for (const std::string& module : modules) record.classes[module] = name;
  }
  record.routing = read_routing(header["routing"]);
  if (header["run"]) record.run = header["run"].string();
  if (const Value aborted = header["aborted"]; aborted && aborted.json() != false) {
    record.aborted = aborted.is_string() ? aborted.string() : dump(aborted.json());
  }
  const Value tensors = header["tensors"];
  if (!tensors) tensors.refuse("missing; list the stored tensors");
  if (tensors.size() > kMostTensors) tensors.refuse(fmt::format("past the limit of {}; store fewer", kMostTensors));
  record.entries.reserve(tensors.size());
  for (const Value& item : tensors.items()) {
    if (!known(item["key"].text(), record.clips)) continue;
    const Value sketch = item[kSketch];
    const bool sketched = has_sketches && sketch;
    if (sketched && needed.empty()) header["requires"].refuse("lacks \"sketch\", though the file has sketches; add it");
    const Entry& entry = record.entries.emplace_back(read_entry(item, file, record.mesh, sketched ? &sketch : nullptr));
    if (entry.sketch) check_sketch(sketch, entry, std::nullopt);
  }
  if (contributes) record.contributions = read_contributions(listed, file, record.mesh);
  if (header["collectives"]) {
    record.collectives.emplace();
    for (const Value& item : header["collectives"].items())
      record.collectives->push_back(read_collective(item, record.mesh));
  }
  return record;
}

}  // namespace gradparity::capture
