#include <cmath>
#include <fmt/format.h>

#include "harness/capture/header_fields.h"
#include "harness/capture/record.h"

namespace gradparity::capture {
namespace {

Json to_json(const Precision& precision) {
  Json json = Json::object();
  put_if_set(json, "compute", precision.compute);
  put_if_set(json, "reduce", precision.reduce);
  put_if_set(json, "master", precision.master);
  put_if_set(json, "floor", precision.floor);
  put_if_set(json, "accumulate", precision.accumulate);
  if (precision.tf32) json["tf32"] = true;
  if (precision.float8) json["float8"] = true;
  for (const PrecisionOverride& item : precision.overrides) {
    Json& types = json["overrides"][item.pattern] = Json::object();
    put_if_set(types, "compute", item.compute);
    put_if_set(types, "reduce", item.reduce);
    put_if_set(types, "master", item.master);
  }
  return json;
}

Json to_json(const Collective& call) {
  Json json{{"op", call.op}, {"axes", call.axes}};
  put_if_set(json, "reduce", call.reduce);
  put_if_set(json, "dtype", call.dtype);
  put_if_set(json, "elements", call.elements);
  put_if_set(json, "phase", call.phase);
  put_if_set(json, "microbatch", call.microbatch);
  put_if_set(json, "at", call.at);
  put_if_set(json, "group", call.group);
  put_if_set(json, "keys", call.keys);
  put_if_set(json, "peer", call.peer);
  return json;
}

Json to_json(const Entry& entry) {
  Json json{{"key", entry.key}, {"shape", entry.shape}};
  if (entry.absent) {
    json["absent"] = true;
    return json;
  }
  if (!entry.flat || entry.box.extent != entry.shape) json["offset"] = entry.box.offset;
  if (entry.flat) json["flat_offset"] = entry.flat->begin;
  if (entry.flat && entry.box.extent != entry.shape) json["extent"] = entry.box.extent;
  if (has_rows(kind(entry.key))) json["row_dim"] = entry.row_dim ? Json(*entry.row_dim) : Json();
  if (entry.row_dim) {
    json["shape"][*entry.row_dim] = nullptr;
    json["offset"][*entry.row_dim] = entry.row_offset ? Json(*entry.row_offset) : Json();
  }
  for (const auto& [axis, how] : entry.partial) json["partial"][axis] = name_of(how);
  if (entry.scale != 1) json["scale"] = entry.scale;
  if (entry.sketch) json[kSketch] = describe_sketch(entry);
  return json;
}

// Adds the entry's tensor to the file, under this name or a numbered one, and returns its fields.
Json put_entry(const Entry& entry, const std::string& name, Safetensors& file) {
  Json json = to_json(entry);
  if (entry.absent) return json;
  std::string free = name;
  if (file.tensors.contains(free)) free = fmt::format("{}#{}", name, file.tensors.size());
  while (!file.tensors.emplace(free, entry.sketch ? entry.sketch->values : entry.stored).second) free += '#';
  if (free != entry.key) json["data"] = free;
  return json;
}

Json unbounded(double value) { return std::isinf(value) ? Json("inf") : Json(value); }

void put_clips(Json& header, const std::vector<Clip>& clips) {
  if (clips.size() == 1 && clips[0].keys.empty() && clips[0].norm_type == 2 &&
      clips[0].norm_key == key_of(Kind::grad_norm)) {
    header["max_norm"] = unbounded(clips[0].max_norm);
    return;
  }
  for (const Clip& clip : clips) {
    header["clips"].push_back({{"keys", clip.keys},
                               {"norm_type", unbounded(clip.norm_type)},
                               {"max_norm", unbounded(clip.max_norm)},
                               {"norm_key", clip.norm_key}});
  }
}

}  // namespace

Entry Entry::whole(const std::string& key, Stored values) {
  Entry entry{.key = key, .shape = values.shape, .box = Box::whole(values.shape)};
  if (has_rows(kind(key)) && !values.shape.empty()) entry.row_dim = 0;
  entry.stored = std::move(values);
  return entry;
}

std::string file_name(Index step, int rank) { return fmt::format("step{}.rank{}.safetensors", step, rank); }

Safetensors to_safetensors(const Record& record) {
  Json header{{"format", kFormat},       {"step", record.step},
              {"rank", record.rank},     {"world_size", record.mesh.size()},
              {"mesh", Json::array()},   {"precision", to_json(record.precision)},
              {"tensors", Json::array()}};
  for (std::size_t a = 0; a < record.mesh.axes.size(); ++a) {
    const Axis& axis = record.mesh.axes[a];
    header["mesh"].push_back(
        {{"name", axis.name}, {"role", name_of(axis.role)}, {"size", axis.size}, {"index", record.place[a]}});
    if (axis.experts) header["mesh"].back()["experts"] = true;
  }
  for (const Flips& flips : record.routing) {
    header["routing"].push_back({{"module", flips.module},
                                 {"tokens", flips.tokens},
                                 {"flips", flips.count},
                                 {"gap", unbounded(flips.gap)},
                                 {"own", flips.own},
                                 {"taken", flips.taken}});
  }
  put_clips(header, record.clips);
  each_plain_field(record, [&](const char* name, const auto& member) { put_if_set(header, name, member); });
  put_if_set(header, "run", record.run);
  put_if_set(header, "aborted", record.aborted);
  put_if_set(header, "skipped", record.skipped);
  put_if_set(header, "copied", record.copied);
  put_if_set(header, "weights_in_use", record.weights_in_use);
  for (const auto& [module, name] : record.classes) header["classes"][name].push_back(module);
  if (!record.optimizers.is_null()) header["optimizers"] = record.optimizers;
  if (record.collectives) {
    header["collectives"] = Json::array();
    for (const Collective& call : *record.collectives) header["collectives"].push_back(to_json(call));
  }

  Safetensors file;
  for (const Entry& entry : record.entries) {
    header["tensors"].push_back(put_entry(entry, entry.key, file));
    if (entry.sketch) header["requires"] = {kSketch};
  }
  if (header.contains("requires") || record.contributions) header[kSketch] = describe_sketching();
  if (record.contributions) {
    Json& listed = header["contributions"] = Json::array();
    for (const auto& [entry, microbatch, terms, added] : *record.contributions) {
      Json json = put_entry(entry, "contribution/" + name_in(entry.key), file);
      json["microbatch"] = microbatch;
      if (terms != 1) json["terms"] = terms;
      if (added != 0) json["added"] = added;
      listed.push_back(std::move(json));
    }
  }
  file.metadata["gradparity"] = dump(header);
  return file;
}

}  // namespace gradparity::capture
