#include "harness/comm/mpi/wire.h"

namespace gradparity::comm::mpi {
namespace {

using nlohmann::json;

template <class T>
json or_null(const std::optional<T>& value) {
  return value ? json(*value) : json();
}

template <class T>
std::optional<T> unless_null(const json& packed) {
  return packed.is_null() ? std::nullopt : std::optional(packed.get<T>());
}

json pack_call(const std::optional<Collective>& call) {
  if (!call) return nullptr;
  return json::array({call->op, call->reduce, or_null(call->dtype), call->axes, or_null(call->elements), call->phase,
                      or_null(call->microbatch), call->keys, or_null(call->peer)});
}

std::optional<Collective> unpack_call(const json& packed) {
  if (packed.is_null()) return std::nullopt;
  Collective call{.dtype = unless_null<DType>(packed[2]),
                  .elements = unless_null<Index>(packed[4]),
                  .microbatch = unless_null<int>(packed[6]),
                  .peer = unless_null<int>(packed[8])};
  packed[0].get_to(call.op);
  packed[1].get_to(call.reduce);
  packed[3].get_to(call.axes);
  packed[5].get_to(call.phase);
  packed[7].get_to(call.keys);
  return call;
}

}  // namespace

json pack(const Request& request) {
  const auto& counts = request.counts;
  return json::array(
      {pack_call(request.call), request.root, counts ? json::array({counts->sent, counts->received}) : json()});
}

Request unpack_request(const json& packed) {
  Request request{*unpack_call(packed[0]), packed[1].get<int>()};
  if (!packed[2].is_null()) {
    request.counts = {packed[2][0].get<std::vector<std::size_t>>(), packed[2][1].get<std::vector<std::size_t>>()};
  }
  return request;
}

json pack(std::span<const Half> halves) {
  json packed = json::array();
  for (const Half& half : halves) packed.push_back(pack_call(half.call));
  return packed;
}

std::vector<Collective> unpack_halves(const json& packed) {
  std::vector<Collective> halves;
  for (const json& half : packed) halves.push_back(*unpack_call(half));
  return halves;
}

json pack(const std::optional<Failure>& outcome) {
  if (!outcome) return nullptr;
  json ranks = json::array();
  for (const RankState& rank : outcome->ranks) {
    ranks.push_back(json::array({pack_call(rank.last), pack_call(rank.pending), rank.finished}));
  }
  return json::array({outcome->kind, outcome->culprits, outcome->message, ranks});
}

std::optional<Failure> unpack_outcome(const json& packed) {
  if (packed.is_null()) return std::nullopt;
  Failure failure{packed[0].get<Failure::Kind>(), packed[1].get<std::vector<int>>(), packed[2].get<std::string>()};
  for (const json& rank : packed[3]) {
    failure.ranks.push_back({unpack_call(rank[0]), unpack_call(rank[1]), rank[2].get<bool>()});
  }
  return failure;
}

}  // namespace gradparity::comm::mpi
