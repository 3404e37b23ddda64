#include "harness/scenario/sources.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "harness/core/error.h"

namespace gradparity::scenario {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostBytes = std::size_t{1} << 30;  // a report of a large sweep is a scenario too

bool present(const Path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

bool is_folder(const Path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

// In the order in which huggingface_hub asks.
Path hub_cache() {
  const std::pair<const char*, const char*> places[] = {{"HF_HUB_CACHE", ""},
                                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                                        {"HF_HOME", "/hub"},
                                                        {"XDG_CACHE_HOME", "/huggingface/hub"},
                                                        {"HOME", "/.cache/huggingface/hub"}};
  for (const auto& [variable, below] : places) {
    const char *value = std::getenv(variable), *home = std::getenv("HOME");
    if (value == nullptr || *value == '\0') continue;
    const std::string path = value + std::string(below);
    return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
  }
  return {};
}

Json of_model(const Path& name, const Path& checkpoint) {
  return {{"name", name.string()}, {"model", {{"checkpoint", checkpoint.string()}}}};
}

Path name_of_folder(const Path& folder) { return source_of(fs::absolute(folder).lexically_normal()).filename(); }

}  // namespace

Path source_of(const Path& path) { return path.has_filename() ? path : path.parent_path(); }

Json scenario_at(const Path& path) {
  const Path source = source_of(path);
  const Path from_beside = source.is_absolute() ? source : source.filename();
  if (is_folder(path)) {
    if (present(path / "config.json")) return of_model(name_of_folder(path), from_beside);
    throw InputError("{}: this folder has no config.json; give a scenario's file, or a Hugging Face model's folder",
                     path.string());
  }
  if (!present(path) && is_hub_id(path.string())) {
    if (cached_model(path.string())) return of_model(path.filename(), path);
    throw InputError(
        "{}: cannot read it: there is no such file, and no such model in the Hugging Face cache; check the path, or {}",
        path.string(), how_to_fetch(path.string()));
  }
  Json json = parse_written_json(read_file(path, kMostBytes), path.string());
  if (!json.contains("model_type") || json.contains("model")) return json;
  return of_model(path.filename() == "config.json" ? name_of_folder(path / "..") : path.stem(), from_beside);
}

std::optional<Path> find_input(const Scenario& scenario, const Path& given, const Path& mark) {
  const auto found = [&](const Path& path) { return present(is_folder(path) ? path / mark : path); };
  const Path beside = scenario.source.parent_path() / given;
  if (given.is_absolute() || !found(beside)) return found(given) ? std::optional(given) : std::nullopt;
  const Path plain = beside.is_absolute() ? fs::proximate(beside.parent_path()) / beside.filename() : beside;
  return found(plain.lexically_normal()) ? plain.lexically_normal() : beside;  // ".." may lead through a link
}

bool is_hub_id(const std::string& text) {
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' || letter == '/';
  };
  return std::ranges::all_of(text, allowed) && std::ranges::count(text, '/') <= 1 &&
         !matches_any({"", ".*", "-*", "/*", "*/", "*/.*", "*.json*"}, text);
}

std::optional<Path> cached_model(const std::string& id) {
  if (!is_hub_id(id)) return std::nullopt;
  std::string name = id;
  if (const std::size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  const Path repository = hub_cache() / ("models--" + name), branch = repository / "refs" / "main";
  if (!present(branch)) return std::nullopt;
  const Path folder = repository / "snapshots" / squeeze(read_file(branch, 1024));
  return present(folder / "config.json") ? std::optional(folder) : std::nullopt;
}

std::string how_to_fetch(const std::string& id) {
  return fmt::format("fetch it with: hf download {} --include '*.json' --include 'model*.safetensors'", id);
}

}  // namespace gradparity::scenario
