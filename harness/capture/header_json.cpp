#include "harness/capture/header_json.h"

#include <bit>
#include <fmt/format.h>
#include <map>
#include <simdjson.h>

namespace gradparity::capture {
namespace {

namespace dom = simdjson::dom;

class SimdjsonTree final : public JsonTree {
 public:
  using JsonTree::JsonTree;

  bool parse(std::string_view text) {
    dom::parser parser;
    return parser.allocate(text.size(), kMostNesting) == simdjson::SUCCESS &&
           parser.parse_into_document(document_, text.data(), text.size()).error() == simdjson::SUCCESS;
  }

  Node root() const override { return node_of(document_.root()); }

  std::optional<Node> find(const Node& object, std::string_view key) const override {
    std::optional<dom::element> found;
    const dom::object members = element_of(object).get_object().value_unsafe();
    for (auto member = members.begin(), end = members.end(); member != end; ++member) {
      if (member.key_equals(key)) found = member.value();
    }
    return found ? std::optional(node_of(*found)) : std::nullopt;
  }

  void each_child(const Node& array_or_object, const Visit& visit) const override {
    const dom::element parent = element_of(array_or_object);
    if (parent.is_object()) {
      for (const auto [key, child] : dom::object(parent)) visit(key, node_of(child));
    } else {
      for (const dom::element child : dom::array(parent)) visit("", node_of(child));
    }
  }

  const Json& json(const Node& node) const override {
    const auto [place, fresh] = converted_.try_emplace(node.handle);
    if (fresh) place->second = convert(element_of(node));
    return place->second;
  }

 private:
  static dom::element element_of(const Node& node) { return std::bit_cast<dom::element>(node.handle); }

  static Node node_of(dom::element element) {
    const auto handle = std::bit_cast<Handle>(element);
    switch (element.type()) {
      case dom::element_type::OBJECT: return {Object{dom::object(element).size()}, handle};
      case dom::element_type::ARRAY: return {Array{dom::array(element).size()}, handle};
      case dom::element_type::STRING: return {std::string_view(element), handle};
      case dom::element_type::BOOL: return {bool(element), handle};
      case dom::element_type::INT64: return {std::int64_t(element), handle};
      case dom::element_type::NULL_VALUE: return {std::monostate{}, handle};
      default: return {double(element), handle};
    }
  }

  static Json convert(dom::element element) {
    if (element.is_object()) {
      Json object = Json::object();
      for (const auto [key, child] : dom::object(element)) object[key] = convert(child);
      return object;
    }
    if (element.is_array()) {
      Json array = Json::array();
      for (const dom::element child : dom::array(element)) array.push_back(convert(child));
      return array;
    }
    if (element.is_string()) return std::string_view(element);
    if (element.is_bool()) return bool(element);
    if (element.is_uint64()) return std::uint64_t(element);
    if (element.is_int64()) return std::int64_t(element);
    return element.is_null() ? Json() : Json(double(element));
  }

  dom::document document_;
  mutable std::map<Handle, Json> converted_;
};

}  // namespace

std::unique_ptr<const JsonTree> parse_header(std::string_view text, const std::string& source, std::string_view part) {
  if (auto tree = std::make_unique<SimdjsonTree>(source); tree->parse(text)) return tree;
  // simdjson cannot say where a text is malformed, and refuses the bare NaN and Infinity that Python writes.
  return tree_of(parse_json(text, fmt::format("{}: {}", source, part)), source);
}

}  // namespace gradparity::capture
