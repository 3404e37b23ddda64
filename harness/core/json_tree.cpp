#include "harness/core/json_tree.h"

#include <bit>
#include <limits>

namespace gradparity::inline core {
namespace {

class NlohmannTree final : public JsonTree {
 public:
  NlohmannTree(const Json& json, std::string source) : JsonTree(std::move(source)), root_(&json) {}
  NlohmannTree(Json&& json, std::string source) : JsonTree(std::move(source)), kept_(std::move(json)), root_(&kept_) {}

  Node root() const override { return node_of(*root_); }

  std::optional<Node> find(const Node& object, std::string_view key) const override {
    const auto found = json(object).find(key);
    return found == json(object).end() ? std::nullopt : std::optional(node_of(*found));
  }

  void each_child(const Node& array_or_object, const Visit& visit) const override {
    const Json& parent = json(array_or_object);
    for (auto child = parent.begin(); child != parent.end(); ++child)
      visit(parent.is_object() ? std::string_view(child.key()) : "", node_of(*child));
  }

  const Json& json(const Node& node) const override { return *std::bit_cast<const Json*>(node.handle[0]); }

 private:
  static Node node_of(const Json& json) {
    const Handle handle{std::bit_cast<std::uintptr_t>(&json)};
    if (json.is_object()) return {Object{json.size()}, handle};
    if (json.is_array()) return {Array{json.size()}, handle};
    if (json.is_string()) return {std::string_view(json.get_ref<const std::string&>()), handle};
    if (json.is_boolean()) return {json.get<bool>(), handle};
    if (!json.is_number()) return {std::monostate{}, handle};
    const bool too_large =
        json.is_number_unsigned() && json.get<std::uint64_t>() > std::numeric_limits<std::int64_t>::max();
    if (json.is_number_float() || too_large) return {json.get<double>(), handle};
    return {json.get<std::int64_t>(), handle};
  }

  Json kept_;
  const Json* root_;
};

}  // namespace

std::unique_ptr<const JsonTree> tree_of(const Json& json, std::string source) {
  return std::make_unique<const NlohmannTree>(json, std::move(source));
}

std::unique_ptr<const JsonTree> tree_of(Json&& json, std::string source) {
  return std::make_unique<const NlohmannTree>(std::move(json), std::move(source));
}

}  // namespace gradparity::inline core
