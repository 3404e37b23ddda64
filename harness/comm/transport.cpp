#include "harness/comm/transport.h"

#include <cstring>

#include "harness/core/error.h"

namespace gradparity::comm {

void copy_bytes(void* to, const void* from, std::size_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

void Transport::copy(const Buffer& from, const Buffer& to, void* /*stream*/) {
  copy_bytes(to.data, from.data, bytes_of(from));
}

void Transport::trade(const Request& /*request*/, const Trade& /*trade*/) {
  throw Unavailable("this back end has no uneven all_to_all");
}

void Transport::transfer(int /*rank*/, std::span<const Half> /*halves*/, void* /*stream*/) {
  throw Unavailable("this back end cannot send or receive");
}

}  // namespace gradparity::comm
