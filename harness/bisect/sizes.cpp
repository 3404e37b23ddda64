
#include <numeric>

#include "harness/bisect/ingredients.h"
#include "harness/core/text.h"

namespace gradparity::bisect {
namespace {

using Pointer = Json::json_pointer;

// With one token the loss and every gradient are zero. Such a case may still fail, but could not pass once fixed.
Index least_of(const std::string& pointer) { return pointer == "/model/vocab" ? 2 : 1; }

bool counts_layers(const std::string& pointer) { return pointer.ends_with("layers"); }

// Every whole number among the model's options, nested ones included.
Strings model_sizes(const Json& scenario) {
  Strings pointers;
  const Json leaves = scenario.at("model").flatten();
  for (const auto& [pointer, value] : leaves.items()) {
    if (value.is_number_integer()) pointers.push_back("/model" + pointer);
  }
  return pointers;
}

// Rounds the batch down to what the data ranks and microbatches divide.
Json with_fitting_batch(Json scenario) {
  const Index unit = layout_of(scenario).data_ranks() * scenario["train"]["accumulation"].get<Index>();
  Json& batch = scenario["data"]["batch"];
  batch = std::max(unit, batch.get<Index>() / unit * unit);
  return scenario;
}

// Three heads cannot be cut in two, so going from tp=3 to tp=2 takes the widths along.
Json with_scaled_widths(Json scenario, Index from, Index to) {
  Strings pointers = model_sizes(scenario);
  pointers.emplace_back("/data/sequence");
  for (const std::string& pointer : pointers) {
    Json& size = scenario[Pointer(pointer)];
    if (!counts_layers(pointer) && size.get<Index>() % from == 0) {
      size = std::max(least_of(pointer), size.get<Index>() / from * to);
    }
  }
  return scenario;
}

Size size_of_axis(const scenario::LayoutAxis& axis) {
  const auto get = [axis](const Json& scenario) -> Index { return (layout_of(scenario).*axis.size).value_or(1); };
  return {axis.name, get, [axis, get](Json scenario, Index value) {
            const Index before = get(scenario);
            scenario::Layout layout = layout_of(scenario);
            layout.*axis.size = static_cast<int>(value);
            if (layout.ep) layout.ep = std::gcd(*layout.ep, layout.data_ranks());
            set_layout(scenario, layout);
            scenario = with_fitting_batch(std::move(scenario));
            return std::vector<Json>{scenario, with_scaled_widths(scenario, before, value)};
          }};
}

Size size_at(const std::string& text) {
  const Pointer pointer(text);
  std::string name = text.substr(1);
  std::ranges::replace(name, '/', '.');
  const auto get = [pointer](const Json& scenario) { return scenario.value(pointer, Index{1}); };
  return {name, get,
          [pointer, text, get](Json scenario, Index value) {
            const Index before = get(scenario);
            const Json scaled = text.starts_with("/model") && !counts_layers(text)
                                    ? with_scaled_widths(scenario, before, value)
                                    : Json();
            scenario[pointer] = value;
            if (text == "/train/accumulation") scenario = with_fitting_batch(std::move(scenario));
            std::vector<Json> ways(1, scenario);
            if (!scaled.is_null()) ways.push_back(scaled);
            return ways;
          },
          least_of(text)};
}

}  // namespace

std::vector<Size> sizes_of(const Json& scenario) {
  std::vector<Size> sizes;
  for (const scenario::LayoutAxis& axis : scenario::kLayoutAxes) sizes.push_back(size_of_axis(axis));
  Strings pointers = model_sizes(scenario);
  const auto widths = std::stable_partition(pointers.begin(), pointers.end(), counts_layers);
  // Small counts, such as heads, must divide the large ones, so they go first.
  std::stable_sort(widths, pointers.end(),
                   [&](const auto& a, const auto& b) { return scenario.at(Pointer(a)) < scenario.at(Pointer(b)); });
  pointers.insert(widths,
                  {"/train/steps", "/train/accumulation", "/data/batch", "/train/loss_chunks", "/data/sequence"});
  for (const std::string& pointer : pointers) sizes.push_back(size_at(pointer));
  return sizes;
}

std::vector<Index> ladder_below(Index value) {
  std::set<Index> rungs{1, value / 2, value - value / 8, value - value / 64};
  for (Index power = 2; power < value; power *= 2) rungs.insert({power, power + power / 2});
  for (Index small = 1; small < 8; ++small) rungs.insert(small);
  return {rungs.lower_bound(1), rungs.lower_bound(std::max<Index>(value, 1))};
}

}  // namespace gradparity::bisect
