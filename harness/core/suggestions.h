// Advice that several refusals share. `suggest` itself is declared in text.h.
#pragma once

namespace gradparity::inline core {

// For what the engine does not have, and a user's own job does.
constexpr const char* kUseCheck = "put `gradparity check --` before your own training command";

}  // namespace gradparity::inline core
