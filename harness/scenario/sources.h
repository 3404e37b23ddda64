// Where scenarios, models and data are found: files, folders, and the local Hugging Face cache. Private.
#pragma once

#include <optional>

#include "harness/scenario/scenario.h"

namespace gradparity::scenario {

// The scenario in this file, or the default one of the model that `path` names. Throws InputError.
Json scenario_at(const Path& path);

// `path`, in the form whose parent is the folder that it lies in.
Path source_of(const Path& path);

// A path that the scenario gives, sought beside it and then in the working folder. A folder counts if it holds `mark`.
// The result is relative to the working folder where it can be, since a report's command repeats the run there.
std::optional<Path> find_input(const Scenario& scenario, const Path& given, const Path& mark = {});

// Whether the text has the form of "gpt2" or "Qwen/Qwen3-0.6B".
bool is_hub_id(const std::string& text);

// The folder of that model's main branch in the cache, if it has a config.json. Nothing is downloaded.
std::optional<Path> cached_model(const std::string& id);

// "fetch it with: ..."
std::string how_to_fetch(const std::string& id);

}  // namespace gradparity::scenario
