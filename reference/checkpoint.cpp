#include "reference/checkpoint.h"

#include <cstring>
#include <set>

#include "harness/core/error.h"
#include "harness/scenario/sources.h"

namespace gradparity::reference {
namespace {

constexpr std::size_t kMostConfigBytes = std::size_t{64} << 20;
constexpr const char* kIndex = "model.safetensors.index.json";

// Bookkeeping, text generation and other tasks' heads.
// clang-format off
const Strings kInertOptions{
    "_*", "*_token_id", "*_version", "*_penalty", "output_*", "return_dict*", "architectures", "model_type", "dtype",
    "torch_dtype", "use_cache", "initializer_range", "gradient_checkpointing", "transformers.js_config", "torchscript",
    "tokenizer_class", "task_specific_params", "finetuning_task", "problem_type", "id2label", "label2id", "num_labels",
    "is_decoder", "chunk_size_feed_forward", "use_bfloat16", "tf_legacy_loss", "tie_encoder_decoder", "do_sample",
    "early_stopping", "max_length", "min_length", "num_beams", "num_beam_groups", "num_return_sequences", "temperature",
    "top_k", "top_p", "typical_p", "*no_repeat_ngram_size", "bad_words_ids", "*suppress_tokens", "prefix",
    "remove_invalid_values", "unsloth_*"};
// clang-format on

bool present(const Path& path) {
  std::error_code error;
  return std::filesystem::exists(path, error);
}

Json read_json(const Path& path) { return parse_written_json(read_file(path, kMostConfigBytes), path.string()); }

Tensor to_float(const capture::Stored& stored) {
  const Tensor copy = at::empty(stored.shape, scalar_type(stored.dtype));
  std::memcpy(copy.data_ptr(), stored.data, stored.bytes());
  return copy.to(at::kFloat);
}

// In any format: seeded weights must not stand in for ones that we cannot read.
bool holds_weights(const Path& folder) {
  const Strings kinds{"*.safetensors*", "*model*.bin*", "*.pt",   "*.pth",  "*.ckpt",
                      "*.h5",           "*.msgpack",    "*.gguf", "*.onnx", "*.distcp"};
  std::error_code error;
  return std::ranges::any_of(std::filesystem::directory_iterator(folder, error),
                             [&](const auto& item) { return matches_any(kinds, item.path().filename().string()); });
}

using StoredTensors = std::map<std::string, capture::Stored>;

// Matrix `index` of a stack that is cut into matrices of this many rows.
capture::Stored matrix_of(capture::Stored stack, Index index, Index rows) {
  stack.shape = {rows, stack.shape[2]};
  stack.data += index * stack.bytes();
  return stack;
}

// The stacks are X.mlp.experts.gate_up_proj [experts, 2 * ffn, dim] and X.mlp.experts.down_proj [experts, dim, ffn].
StoredTensors unstack_experts(const StoredTensors& given, const Checkpoint::ExpertNames& names) {
  StoredTensors tensors;
  for (const auto& [name, stored] : given) {
    const std::string mixture = name.substr(0, name.find(".mlp.")) + "." + names.mixture;
    const bool fused = name.ends_with(".mlp.experts.gate_up_proj");
    if (stored.shape.size() != 3 || !(fused || name.ends_with(".mlp.experts.down_proj"))) {
      tensors[name.ends_with(".mlp.gate.weight") ? mixture + ".gate.weight" : name] = stored;
      continue;
    }
    const Strings parts = fused ? Strings{names.gate, names.up} : Strings{names.down};
    const Index each = std::ssize(parts), count = stored.size() == 0 ? 0 : stored.shape[0] * each;
    for (Index i = 0; i < count; ++i) {
      tensors[fmt::format("{}.experts.{}.{}.weight", mixture, i / each, parts[i % each])] =
          matrix_of(stored, i, stored.shape[1] / each);
    }
  }
  return tensors;
}

std::set<std::string> weight_files(const Path& folder) {
  if (present(folder / "model.safetensors")) return {"model.safetensors"};
  const Path path = folder / kIndex;
  if (!present(path)) {
    throw InputError(
        "{}: there is no model.safetensors and no {}; save the weights as safetensors, or give its config.json alone "
        "for seeded ones",
        folder.string(), kIndex);
  }
  const Json index = read_json(path);
  const Value map = Value(index, path.string())["weight_map"];
  if (map.keys().empty()) map.refuse("it lists no weights; download the checkpoint again");
  std::set<std::string> files;
  for (const std::string& name : map.keys()) {
    const std::string file = map[name].string();
    if (Path(file).has_parent_path()) map[name].refuse("give the name of a file in the checkpoint's own folder");
    files.insert(file);
  }
  return files;
}

}  // namespace

Checkpoint::Checkpoint(const Value& model, const scenario::Scenario& scenario) : name_(model["checkpoint"].string()) {
  const auto local = scenario::find_input(scenario, name_, "config.json");
  const auto found = local ? local : scenario::cached_model(name_);
  if (!found) {
    const std::string remedy =
        scenario::is_hub_id(name_)
            ? ", nor in the Hugging Face cache; check the path, or " + scenario::how_to_fetch(name_)
            : "; give a Hugging Face model's folder, config.json or hub id";
    model["checkpoint"].refuse(fmt::format("\"{}\" is not a folder with a config.json{}", name_, remedy));
  }
  const bool is_folder = std::filesystem::is_directory(*found);
  folder_ = is_folder ? *found : found->parent_path();
  config_file_ = is_folder ? folder_ / "config.json" : *found;
  config_ = read_json(config_file_);
  has_weights_ = is_folder && holds_weights(folder_);
  if (!has_weights_) {
    notes_.push_back(fmt::format("the weights are seeded, since {}",
                                 !is_folder ? "a config was given alone; give its folder to load them"
                                 : local    ? "the folder holds none"
                                            : "the cache holds none; " + scenario::how_to_fetch(name_)));
  }
  if (local) name_ = local->string();
}

std::vector<Path> Checkpoint::files() const {
  if (!has_weights_) return {config_file_};
  std::vector<Path> files{config_file_, folder_ / kIndex};
  for (const std::string& name : weight_files(folder_)) files.push_back(folder_ / name);
  return files;
}

void Checkpoint::require(const std::string& key, const Json& value) const {
  const Value option = config()[key];
  if (option && option.json() != value) {
    option.refuse(fmt::format("only {} is implemented; for this model, {}", dump(value), kUseCheck));
  }
}

void Checkpoint::allow(const Strings& known) const {
  const Json fixed{{"add_cross_attention", false}, {"is_encoder_decoder", false}, {"pruned_heads", Json::object()}};
  for (const std::string& key : config().keys()) {
    if (fixed.contains(key)) {
      require(key, fixed[key]);
    } else if (config()[key] && !matches_any(known, key) && !matches_any(kInertOptions, key)) {
      config()[key].refuse(fmt::format(
          "this option is not implemented; if it leaves the model as it is, remove it from the file, and if not, {}",
          kUseCheck));
    }
  }
}

std::map<std::string, capture::Stored> Checkpoint::read_tensors() const {
  std::map<std::string, capture::Stored> tensors;
  for (const std::string& file : weight_files(folder_)) {
    capture::Safetensors part = capture::read_packed_safetensors(folder_ / file);
    tensors.merge(part.tensors);
    if (!part.tensors.empty()) {
      throw InputError("{}: {} is also in another file; download the checkpoint again", (folder_ / file).string(),
                       part.tensors.begin()->first);
    }
    if (!part.unsupported.empty()) {
      throw InputError("{}: {} has the dtype {}; use a checkpoint that is not quantised", (folder_ / file).string(),
                       part.unsupported.begin()->first, part.unsupported.begin()->second);
    }
  }
  return experts_ ? unstack_experts(tensors, *experts_) : tensors;
}

void Checkpoint::bind(const Blueprint& blueprint, const std::string& prefix, const Strings& leftovers) {
  if (!has_weights_) return;
  auto tensors = read_tensors();
  const auto refusal = [&](const std::string& name, const std::string& problem) {
    return InputError("{}: the weight {} {}", folder_.string(), name, problem);
  };
  for (const Parameter& parameter : blueprint.parameters()) {
    const std::string& name = parameter.name;
    auto found = tensors.extract(name);
    if (!found && name.starts_with(prefix)) found = tensors.extract(name.substr(prefix.size()));
    // Writers keep either name of a tied weight, or both.
    auto twin = parameter.shared ? tensors.extract("lm_head.weight") : decltype(found)();
    if (!found) std::swap(found, twin);
    if (!found) throw refusal(name, "is missing; check that config.json belongs to these files");
    const capture::Stored& stored = weights_[name] = found.mapped();
    if (stored.shape != parameter.shape) {
      throw refusal(name, fmt::format("has the shape {}, but config.json implies {}; check that they belong together",
                                      to_string(stored.shape), to_string(parameter.shape)));
    }
    if (!is_float(stored.dtype) || size_of(stored.dtype) == 1) {
      throw refusal(name, fmt::format("is {}; use a checkpoint that is not quantised", name_of(stored.dtype)));
    }
    const Tensor values = to_float(stored);
    if (!std::isfinite(values.sum(at::kDouble).item<double>())) {
      throw refusal(name, "holds NaN or infinity; use an undamaged checkpoint");
    }
    if (twin && (twin.mapped().shape != stored.shape || !to_float(twin.mapped()).equal(values))) {
      throw refusal(twin.key(), "differs from " + name + ", to which it is tied; set tie_word_embeddings to false");
    }
  }
  for (const auto& [name, stored] : tensors) {
    if (matches_any(leftovers, name)) continue;
    throw refusal(name, "has no place in the model; check that config.json belongs to these files");
  }
}

Tensor Checkpoint::load(const std::string& name) const { return to_float(weights_.at(name)); }

}  // namespace gradparity::reference
