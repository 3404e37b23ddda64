#include "harness/capture/key.h"

#include <algorithm>
#include <array>

namespace gradparity::capture {
namespace {

constexpr std::array<std::string_view, static_cast<std::size_t>(Kind::other)> kNames{
    "param",           "buffer",          "state",
    "input",           "activation",      "loss",
    "tokens",          "microbatch_loss", "microbatch_tokens",
    "activation_grad", "input_grad",      "grad",
    "grad_norm",       "clipped",         "updated",
    "updated_buffer",  "local_grad",      "argument"};

}  // namespace

Kind kind(std::string_view key) {
  return static_cast<Kind>(std::ranges::find(kNames, key.substr(0, key.find('/'))) - kNames.begin());
}

std::string key_of(Kind kind) { return std::string(kNames.at(static_cast<std::size_t>(kind))); }

std::string key_of(Kind kind, std::string_view name) { return key_of(kind).append("/").append(name); }

std::string sibling(Kind kind, std::string_view key) { return key_of(kind, key.substr(key.find('/') + 1)); }

}  // namespace gradparity::capture
