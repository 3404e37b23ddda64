#include "harness/core/fields.h"

#include <algorithm>
#include <cmath>
#include <fmt/ranges.h>

#include "harness/core/error.h"

namespace gradparity::inline core {
namespace {

using Node = JsonTree::Node;

// The way from `from` down to the value with this handle, such as ".tensors[3].key".
std::optional<std::string> path_to(const JsonTree& tree, const Node& from, const JsonTree::Handle& handle) {
  if (from.handle == handle) return "";
  const bool is_array = std::holds_alternative<JsonTree::Array>(from.content);
  if (!is_array && !std::holds_alternative<JsonTree::Object>(from.content)) return std::nullopt;
  std::optional<std::string> path;
  std::size_t index = 0;
  tree.each_child(from, [&](std::string_view key, const Node& child) {
    if (const auto rest = path ? std::nullopt : path_to(tree, child, handle))
      path = is_array ? fmt::format("[{}]{}", index, *rest) : fmt::format(".{}{}", key, *rest);
    ++index;
  });
  return path;
}

}  // namespace

Value::Value(const Json& json, std::string source) : tree_(tree_of(json, std::move(source))), node_(tree_->root()) {}

// A pointer that owns nothing is copied without counting.
Value::Value(const JsonTree& tree) : Value({std::shared_ptr<void>(), &tree}, tree.root()) {}

const Json& Value::json() const {
  static const Json kNull;
  return *this ? tree_->json(node_) : kNull;
}

std::string Value::where() const {
  const std::string path = path_to(*tree_, tree_->root(), node_.handle).value_or("") + missing_;
  return path.empty() ? tree_->source() : tree_->source() + ": " + path.substr(path[0] == '.' ? 1 : 0);
}

void Value::refuse(const std::string& problem) const { throw InputError("{}: {}", where(), problem); }

void Value::expect(bool satisfied, std::string_view wanted) const {
  if (satisfied) return;
  if (!*this) refuse(fmt::format("missing; give {}", wanted));
  const std::string found = dump(json());
  refuse(fmt::format("found {}{}; give {}", found.substr(0, 60), found.size() > 60 ? "..." : "", wanted));
}

std::size_t Value::size() const {
  if (is_array()) return std::get<JsonTree::Array>(node_.content).size;
  return holds<JsonTree::Object>() ? std::get<JsonTree::Object>(node_.content).size : 0;
}

bool Value::contains(std::string_view key) const { return holds<JsonTree::Object>() && tree_->find(node_, key); }

Value Value::operator[](std::string_view key) const {
  expect(!*this || holds<JsonTree::Object>(), "an object");
  if (const auto found = *this ? tree_->find(node_, key) : std::nullopt) return {tree_, *found};
  Value left_out(tree_, {.handle = node_.handle});
  left_out.missing_.append(missing_).append(1, '.').append(key);
  return left_out;
}

std::vector<std::pair<std::string_view, Value>> Value::members() const {
  expect(!*this || holds<JsonTree::Object>(), "an object");
  if (!*this) return {};
  std::vector<std::pair<std::string_view, Node>> nodes;
  nodes.reserve(size());
  tree_->each_child(node_, [&](std::string_view key, const Node& child) { nodes.emplace_back(key, child); });
  std::ranges::stable_sort(nodes, {}, [](const auto& member) { return member.first; });
  std::vector<std::pair<std::string_view, Value>> all;
  all.reserve(nodes.size());
  for (const auto& [key, node] : nodes) {
    if (!all.empty() && all.back().first == key) all.pop_back();
    all.emplace_back(key, Value(tree_, node));
  }
  return all;
}

Strings Value::keys() const {
  Strings names;
  for (const auto& [key, value] : members()) names.emplace_back(key);
  return names;
}

std::vector<Value> Value::items() const {
  expect(!*this || is_array(), "a list");
  std::vector<Value> values;
  values.reserve(size());
  if (*this) tree_->each_child(node_, [&](std::string_view, const Node& item) { values.push_back({tree_, item}); });
  return values;
}

void Value::allow(const Strings& known) const {
  for (const std::string& key : keys()) {
    if (std::ranges::find(known, key) == known.end()) (*this)[key].refuse("unknown key; " + suggest(key, known));
  }
}

Index Value::integer(Index least, Index most) const {
  std::optional<Index> value;
  if (holds<Index>()) value = std::get<Index>(node_.content);
  if (const double* real = std::get_if<double>(&node_.content)) {
    if (std::abs(*real) < 0x1p53 && *real == std::floor(*real)) value = static_cast<Index>(*real);
  }
  if (!value || *value < least || *value > most) {
    expect(false, most == kLargest ? fmt::format("a whole number of at least {}", least)
                                   : fmt::format("a whole number from {} to {}", least, most));
  }
  return *value;
}

double Value::number(double least, double most) const {
  std::optional<double> value;
  if (holds<Index>()) value = static_cast<double>(std::get<Index>(node_.content));
  if (holds<double>()) value = std::get<double>(node_.content);
  if (!value || *value < least || *value > most) expect(false, fmt::format("a number from {:g} to {:g}", least, most));
  return *value;
}

bool Value::boolean() const {
  expect(holds<bool>(), "true or false");
  return std::get<bool>(node_.content);
}

std::string_view Value::text() const {
  expect(is_string(), "a string");
  return std::get<std::string_view>(node_.content);
}

Strings Value::strings() const {
  if (is_string()) return {string()};
  Strings texts;
  for (const Value& item : items()) texts.push_back(item.string());
  return texts;
}

Shape Value::shape() const {
  constexpr std::size_t kMostDimensions = 16;
  expect(is_array() && size() <= kMostDimensions, "a list of at most 16 sizes");
  Shape sizes;
  sizes.reserve(size());
  tree_->each_child(node_, [&](std::string_view, const Node& item) { sizes.push_back(Value(tree_, item).integer(0)); });
  if (!checked_elements(sizes)) refuse(fmt::format("the shape {} overflows; give the real sizes", to_string(sizes)));
  return sizes;
}

std::string Value::choice(const Strings& valid) const {
  if (!*this) expect(false, fmt::format("one of {}", fmt::join(valid, ", ")));
  std::string word = squeeze(string());
  if (std::ranges::find(valid, word) == valid.end()) {
    refuse(fmt::format("unknown value \"{}\"; {}", string().substr(0, 60), suggest(word, valid)));
  }
  return word;
}

}  // namespace gradparity::inline core
