// A sketch's fields in a capture's header, read and written.
#pragma once

#include "harness/capture/record.h"
#include "harness/core/fields.h"

namespace gradparity::capture {

// The feature that a file with sketched entries lists in `requires`, and the name of the fields.
constexpr const char* kSketch = "sketch";

// The header's field: which sketch this is.
Json describe_sketching();
void check_sketching(const Value& field);

// An entry's field. `entry.stored` comes in as the stored tensor, and leaves as the dtype and shape of the values.
Json describe_sketch(const Entry& entry);
void read_sketch(const Value& field, Entry& entry);

// Throws InputError unless the numbers of a sketch can be those of this block, or of a sum of `terms` such.
void check_sketch(const Value& item, const Entry& entry, std::optional<Index> terms);

}  // namespace gradparity::capture
