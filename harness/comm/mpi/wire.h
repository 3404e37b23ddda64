// Requests and failures as messages. Both ends are the same program, so this is no stable format.
#pragma once

#include <nlohmann/json.hpp>

#include "harness/comm/transport.h"
#include "harness/comm/world.h"

// The library has its own only from 3.12 on.
template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& packed, const std::optional<T>& value) { packed = value ? json(*value) : json(); }
  static void from_json(const json& packed, std::optional<T>& value) {
    value = packed.is_null() ? std::nullopt : std::optional(packed.get<T>());
  }
};

namespace gradparity::inline core {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Collective, op, reduce, dtype, axes, elements, phase, microbatch, keys, peer)
}  // namespace gradparity::inline core

namespace gradparity::comm {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Counts, sent, received)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Request, call, counts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankState, last, pending, finished)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Failure, kind, culprits, message, ranks)
}  // namespace gradparity::comm
