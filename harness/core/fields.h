// Typed reading of JSON, where every error names the file, the field and the remedy.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "harness/core/box.h"
#include "harness/core/json_tree.h"
#include "harness/core/text.h"

namespace gradparity::inline core {

// A JSON value and where it stands. It refers to the document, which must outlive it. Null counts as left out.
// Every accessor throws InputError if the value is missing, of another type or out of range.
class Value {
 public:
  static constexpr Index kLargest = std::numeric_limits<Index>::max();

  Value(const Json& json, std::string source);
  explicit Value(const JsonTree& tree);

  explicit operator bool() const { return !holds<std::monostate>(); }
  const Json& json() const;

  bool is_array() const { return holds<JsonTree::Array>(); }
  bool is_string() const { return holds<std::string_view>(); }
  bool is_count() const { return holds<Index>() && std::get<Index>(node_.content) >= 0; }
  std::size_t size() const;                   // of an array or an object; otherwise 0
  bool contains(std::string_view key) const;  // even as null

  Value operator[](std::string_view key) const;                     // of an object; a missing object has no keys
  std::vector<std::pair<std::string_view, Value>> members() const;  // by key
  Strings keys() const;
  std::vector<Value> items() const;  // of an array; a missing array is empty

  // Refuses keys other than these, naming the nearest.
  void allow(const Strings& known) const;

  Index integer(Index least, Index most = kLargest) const;
  double number(double least, double most) const;
  bool boolean() const;
  std::string_view text() const;  // of a string, in the document
  std::string string() const { return std::string(text()); }
  Strings strings() const;  // an array of strings, or one alone
  Shape shape() const;
  std::string choice(const Strings& valid) const;  // whatever its case and spacing

  Index integer_or(Index fallback, Index least, Index most) const { return *this ? integer(least, most) : fallback; }
  double number_or(double fallback, double least, double most) const { return *this ? number(least, most) : fallback; }
  bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }
  std::string string_or(const std::string& fallback) const { return *this ? string() : fallback; }

  std::string where() const;  // "file: model.dim"; it searches the document, so it is for messages only
  [[noreturn]] void refuse(const std::string& problem) const;

 private:
  Value(std::shared_ptr<const JsonTree> tree, const JsonTree::Node& node) : tree_(std::move(tree)), node_(node) {}

  template <class Content>
  bool holds() const {
    return std::holds_alternative<Content>(node_.content);
  }
  void expect(bool satisfied, std::string_view wanted) const;

  std::shared_ptr<const JsonTree> tree_;
  JsonTree::Node node_;  // of a value that is not in the document: null, with the handle of its nearest ancestor
  std::string missing_;  // the keys from that ancestor on, each after a dot
};

}  // namespace gradparity::inline core
