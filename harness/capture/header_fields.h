// The fields of a capture's header that the reader and the writer share.
#pragma once

#include "harness/capture/record.h"
#include "harness/core/fields.h"

namespace gradparity::capture {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Change, op, at, keys)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Microbatch, data_rank, microbatch, weight, terms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Remark, code, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Audit, code, text, cause, step, at, help, keys)

// Calls `field(name, member)` for those that need no check, and are left out where they are empty or false.
void each_plain_field(auto& record, auto&& field) {
  field("previous_step", record.previous_step);
  field("last_step", record.last_step);
  field("ended_early", record.ended_early);
  field("device", record.device);
  field("warnings", record.warnings);
  field("left_out", record.left_out);
  field("found_loss", record.found_loss);
  field("open_ledger", record.trace_began_late);
  field("loss_scale", record.loss_scale);
  field("waiting", record.params_not_stepped);
  field("changes", record.changes);
  field("lines", record.lines);
  field("audits", record.audits);
  field("inferred_layout", record.inferred_layout);
  field("recorded_by", record.recorded_by);
  field("made_for", record.made_for);
  field("pins", record.pins);
  field("caveats", record.caveats);
  field("unrecorded", record.unrecorded);
  field("loss_size", record.loss_size);
  field("term_weights", record.term_weights);
  field("microbatches", record.microbatches);
  field("same_bits", record.same_bits);
  field("wide_loss", record.wide_loss);
  field("noise", record.noise);
  field("of_one_rank", record.of_one_rank);
  field("own", record.own);
  field("unpinned", record.unpinned);
  field("setup", record.setup);
  field("kernels", record.kernels);
  field("graph", record.graph);
  field("logged", record.logged);
  field("repeats", record.repeats);
  field("repeat_noise", record.repeat_noise);
  field("resumes", record.resumes);
  field("after_save", record.after_save);
  field("generators", record.generators);
  field("drawn_from", record.drawn_from);
  field("schedulers", record.schedulers);
}

// The feature that a file with sketched entries lists in `requires`, and the name of the fields.
constexpr const char* kSketch = "sketch";

// The header's field: which sketch this is.
Json describe_sketching();
void check_sketching(const Value& field);

// An entry's field. `entry.stored` comes in as the stored tensor, and leaves as the dtype and shape of the values.
Json describe_sketch(const Entry& entry);
void read_sketch(const Value& field, Entry& entry);

// Throws InputError unless the numbers of a sketch can be those of this block, or of a sum of `terms` such.
void check_sketch(const Value& field, const Entry& entry, std::optional<Index> terms);

}  // namespace gradparity::capture
