// Typed reading of JSON, where every error names the file, the field and the remedy.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "harness/core/box.h"
#include "harness/core/json.h"
#include "harness/core/text.h"

namespace gradparity::inline core {

// A JSON value and where it stands. It refers to the document, which must outlive it. Null counts as left out.
// Every accessor throws InputError if the value is missing, of another type or out of range.
class Value {
 public:
  static constexpr Index kLargest = std::numeric_limits<Index>::max();

  Value(const Json& json, std::string source)
      : json_(&json), source_(std::make_shared<std::string>(std::move(source))) {}

  explicit operator bool() const { return !json_->is_null(); }
  const Json& json() const { return *json_; }

  Value operator[](const std::string& key) const;  // of an object; a missing object has no keys
  Strings keys() const;
  std::vector<Value> items() const;  // of an array; a missing array is empty

  // Refuses keys other than these, naming the nearest.
  void allow(const Strings& known) const;

  Index integer(Index least, Index most = kLargest) const;
  double number(double least, double most) const;
  bool boolean() const;
  std::string string() const;
  Strings strings() const;  // an array of strings, or one alone
  Shape shape() const;
  std::string choice(const Strings& valid) const;  // whatever its case and spacing

  Index integer_or(Index fallback, Index least, Index most) const { return *this ? integer(least, most) : fallback; }
  double number_or(double fallback, double least, double most) const { return *this ? number(least, most) : fallback; }
  bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }
  std::string string_or(const std::string& fallback) const { return *this ? string() : fallback; }

  std::string where() const;  // "file: model.dim"
  [[noreturn]] void refuse(const std::string& problem) const;

 private:
  Value child(const Json& json, std::string path) const;
  void expect(bool satisfied, std::string_view wanted) const;

  const Json* json_;
  std::shared_ptr<const std::string> source_;
  std::string path_;
};

}  // namespace gradparity::inline core
