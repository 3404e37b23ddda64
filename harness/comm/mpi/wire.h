// Requests and failures as messages. Both ends are the same program, so this is no stable format.
#pragma once

#include <nlohmann/json.hpp>

#include "harness/comm/transport.h"
#include "harness/comm/world.h"

namespace gradparity::comm::mpi {

nlohmann::json pack(const Request& request);
nlohmann::json pack(const std::optional<Failure>& outcome);
nlohmann::json pack(std::span<const Half> halves);
std::vector<Collective> unpack_halves(const nlohmann::json& packed);
Request unpack_request(const nlohmann::json& packed);
std::optional<Failure> unpack_outcome(const nlohmann::json& packed);

}  // namespace gradparity::comm::mpi
