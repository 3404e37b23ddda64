#include "harness/core/fields.h"

#include <algorithm>
#include <cmath>
#include <fmt/ranges.h>

#include "harness/core/error.h"

namespace gradparity::inline core {

Value Value::child(const Json& json, std::string path) const {
  Value value = *this;
  value.json_ = &json;
  value.path_ = std::move(path);
  return value;
}

std::string Value::where() const { return path_.empty() ? *source_ : *source_ + ": " + path_; }

void Value::refuse(const std::string& problem) const { throw InputError("{}: {}", where(), problem); }

void Value::expect(bool satisfied, std::string_view wanted) const {
  if (satisfied) return;
  if (!*this) refuse(fmt::format("missing; give {}", wanted));
  const std::string found = dump(*json_);
  refuse(fmt::format("found {}{}; give {}", found.substr(0, 60), found.size() > 60 ? "..." : "", wanted));
}

Value Value::operator[](const std::string& key) const {
  static const Json kMissing;
  expect(!*this || json_->is_object(), "an object");
  const auto found = json_->find(key);
  return child(found == json_->end() ? kMissing : *found, path_.empty() ? key : path_ + "." + key);
}

Strings Value::keys() const {
  expect(!*this || json_->is_object(), "an object");
  Strings names;
  for (auto item = json_->begin(); item != json_->end(); ++item) names.push_back(item.key());
  return names;
}

std::vector<Value> Value::items() const {
  expect(!*this || json_->is_array(), "a list");
  std::vector<Value> values;
  for (const Json& item : *json_) values.push_back(child(item, fmt::format("{}[{}]", path_, values.size())));
  return values;
}

void Value::allow(const Strings& known) const {
  for (const std::string& key : keys()) {
    if (std::ranges::find(known, key) == known.end()) (*this)[key].refuse("unknown key; " + suggest(key, known));
  }
}

Index Value::integer(Index least, Index most) const {
  std::optional<Index> value;
  if (json_->is_number_float()) {
    const double real = json_->get<double>();
    if (std::abs(real) < 0x1p53 && real == std::floor(real)) value = static_cast<Index>(real);
  } else if (json_->is_number_unsigned() ? json_->get<std::uint64_t>() <= kLargest : json_->is_number()) {
    value = json_->get<Index>();
  }
  if (!value || *value < least || *value > most) {
    expect(false, most == kLargest ? fmt::format("a whole number of at least {}", least)
                                   : fmt::format("a whole number from {} to {}", least, most));
  }
  return *value;
}

double Value::number(double least, double most) const {
  if (!json_->is_number() || json_->get<double>() < least || json_->get<double>() > most) {
    expect(false, fmt::format("a number from {:g} to {:g}", least, most));
  }
  return json_->get<double>();
}

bool Value::boolean() const {
  expect(json_->is_boolean(), "true or false");
  return json_->get<bool>();
}

std::string Value::string() const {
  expect(json_->is_string(), "a string");
  return json_->get<std::string>();
}

Strings Value::strings() const {
  if (json_->is_string()) return {string()};
  Strings texts;
  for (const Value& item : items()) texts.push_back(item.string());
  return texts;
}

Shape Value::shape() const {
  constexpr std::size_t kMostDimensions = 16;
  expect(json_->is_array() && json_->size() <= kMostDimensions, "a list of at most 16 sizes");
  Shape sizes;
  for (const Value& item : items()) sizes.push_back(item.integer(0));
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
