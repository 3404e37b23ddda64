// A parsed JSON document as a `Value` reads it, whichever parser holds it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <variant>

#include "harness/core/json.h"

namespace gradparity::inline core {

class JsonTree {
 public:
  struct Array {
    std::size_t size;
  };
  struct Object {
    std::size_t size;
  };
  using Handle = std::array<std::uintptr_t, 2>;  // the parser's own reference to a value
  struct Node {
    // A whole number past the range of 64 signed bits is a double.
    std::variant<std::monostate, bool, std::int64_t, double, std::string_view, Array, Object> content;
    Handle handle{};
  };
  using Visit = std::function<void(std::string_view key, const Node& child)>;

  explicit JsonTree(std::string source) : source_(std::move(source)) {}
  JsonTree(const JsonTree&) = delete;
  JsonTree& operator=(const JsonTree&) = delete;
  virtual ~JsonTree() = default;

  const std::string& source() const { return source_; }  // names the document in messages

  virtual Node root() const = 0;
  virtual std::optional<Node> find(const Node& object, std::string_view key) const = 0;  // the last, if it repeats
  virtual void each_child(const Node& array_or_object, const Visit& visit) const = 0;
  virtual const Json& json(const Node& node) const = 0;

 private:
  std::string source_;
};

// The first refers to the document, and the second keeps it.
std::unique_ptr<const JsonTree> tree_of(const Json& json, std::string source);
std::unique_ptr<const JsonTree> tree_of(Json&& json, std::string source);

}  // namespace gradparity::inline core
