#include "harness/capture/step.h"

#include <algorithm>
#include <span>

#include "harness/capture/sketch.h"
#include "harness/core/error.h"
#include "harness/core/parallel.h"

namespace gradparity::capture {
namespace {

[[noreturn]] void disagree(const Record& a, const Record& b, const std::string& what) {
  throw InputError("{}: disagrees with {} on {}; keep the files of one run alone in the folder, or record it again",
                   b.source, a.source, what);
}

std::vector<int> ranks_where(const std::vector<Record>& records, bool (*test)(const Record&)) {
  std::vector<int> ranks;
  for (const Record& record : records) {
    if (test(record)) ranks.push_back(record.rank);
  }
  return ranks;
}

void check_shapes(const std::string& key, std::span<const Piece> stored, const std::vector<Record>& records) {
  const Kind of = kind(key);
  const bool local = has_rows(of) || is_per_microbatch(of) || of == Kind::state || of == Kind::updated_buffer;
  for (const Piece& piece : stored) {
    const Entry &a = *stored[0].entry, &b = *piece.entry;
    const auto refuse = [&](const std::string& what) { disagree(records[stored[0].rank], records[piece.rank], what); };
    if (!local && a.shape != b.shape)
      refuse(fmt::format("the shape of {} ({} and {})", key, to_string(b.shape), to_string(a.shape)));
    if (a.row_dim != b.row_dim || (a.row_dim && a.shape.size() != b.shape.size())) refuse("the dimensions of " + key);
  }
}

// Holes are read as zeros, so a damaged shape could take years to measure. Real ones are the shards of some ranks.
void check_filled(std::span<const Piece> pieces, const std::vector<Record>& records) {
  constexpr Index kQuickToRead = Index{1} << 31;
  constexpr double kMostUneven = 1024;
  double stored = 0;
  for (const Piece& piece : pieces) stored += static_cast<double>(piece.entry->stored.size());
  for (const auto& [rank, entry] : pieces) {
    const Index size = elements(entry->shape);
    if (size <= kQuickToRead || static_cast<double>(size) <= kMostUneven * stored * static_cast<double>(records.size()))
      continue;
    throw InputError("{}: shape: {} is declared as {}, but all ranks store only {} elements of it; give the real sizes",
                     records[rank].source, entry->key, to_string(entry->shape), stored);
  }
}

}  // namespace

void check_same_run(const Record& a, const Record& b) {
  if (a.run != b.run)
    disagree(a, b, fmt::format("the run (\"{}\" and \"{}\")", b.run.value_or(""), a.run.value_or("")));
  if (a.mesh.size() != b.mesh.size()) {
    disagree(a, b, fmt::format("the world_size ({} and {})", b.mesh.size(), a.mesh.size()));
  }
  if (a.mesh != b.mesh) disagree(a, b, fmt::format("the mesh ({} and {})", b.mesh.describe(), a.mesh.describe()));
  // What a recorder could see of the precision may change from step to step, but not between ranks with the same
  // modules.
  if (a.step == b.step && a.precision != b.precision && !a.aborted && !b.aborted && !hold_other_parts(a, b))
    disagree(a, b, "the precision");
  if (a.step == b.step && a.contributions.has_value() != b.contributions.has_value())
    disagree(a, b, "whether there are contributions");
}

Step::Step(std::vector<Record> records) : records_(std::move(records)) {
  // Sketches compare only with sketches, and a rank may have turned to them when its activations grew large.
  has_sketches_ = std::ranges::any_of(records_, [](const Record& record) {
    return std::ranges::any_of(record.entries, [](const Entry& entry) { return entry.sketch != nullptr; });
  });
  if (has_sketches_)
    parallel_for(records_.size(), [&](std::size_t i) { records_[i] = sketched(std::move(records_[i])); });
  for (const Record& record : records_) {
    check_same_run(first(), record);
    if (const auto [other, fresh] = rank_at_.emplace(record.place, record.rank); !fresh) {
      throw InputError("{}: mesh: has the same place as rank {}; give each rank its own index", record.source,
                       other->second);
    }
    not_stepped_.insert(record.params_not_stepped.begin(), record.params_not_stepped.end());
    for (const Entry& entry : record.entries) {
      std::vector<Piece>& pieces = pieces_[entry.key];
      if (pieces.empty()) keys_.push_back(entry.key);
      pieces.push_back({record.rank, &entry});
    }
  }
  join_parts(records_);
  parallel_for(keys_.size(), [&](std::size_t i) {
    std::vector<Piece>& pieces = pieces_.at(keys_[i]);
    // The first piece speaks for the key's shape, so it should be one that holds values.
    const auto empty = std::ranges::stable_partition(pieces, [](const Piece& piece) { return !piece.entry->empty(); });
    const std::span<const Piece> stored(pieces.begin(), empty.begin());
    check_shapes(keys_[i], stored, records_);
    check_filled(stored, records_);
  });
  forget_unfinished();
  std::erase_if(keys_, [&](const std::string& key) { return !has(key); });
  for (const std::string& key : keys_) keys_by_kind_[kind(key)].push_back(key);
  index_contributions();
}

void Step::index_contributions() {
  for (const Record& record : records_) {
    if (!record.contributions) continue;
    for (const Contribution& contribution : *record.contributions) {
      const Entry& entry = contribution.entry;
      std::vector<Contributed>& all = contributions_[entry.key];
      if (all.empty()) contributed_.push_back(entry.key);
      all.push_back({record.rank, &contribution});
      const Shape& expected = has(entry.key) ? shape(entry.key) : all[0].contribution->entry.shape;
      if (entry.shape == expected) continue;
      throw InputError("{}: contributions: one to {} has the shape {}, and not {}; give the whole tensor's shape",
                       record.source, entry.key, to_string(entry.shape), to_string(expected));
    }
  }
}

const std::vector<Contributed>& Step::contributions(const std::string& key) const {
  static const std::vector<Contributed> kNone;
  const auto found = contributions_.find(key);
  return found == contributions_.end() ? kNone : found->second;
}

// A missing shard leaves a hole, but missing rows or terms would pass for a smaller batch or another sum.
void Step::forget_unfinished() {
  const std::vector<int> stopped = aborted();
  if (stopped.empty()) return;
  std::erase_if(pieces_, [&](const auto& item) {
    const auto& [key, pieces] = item;
    std::set<int> holders;
    bool pooled = has_rows(kind(key)) || key.find('/') == std::string::npos;
    for (const auto& [rank, entry] : pieces) {
      holders.insert(rank);
      pooled = pooled || !entry->partial.empty();
    }
    return pooled && !std::ranges::includes(holders, stopped);
  });
}

int Step::leader(int rank, const AxisNames& axes) const {
  if (axes.empty()) return rank;
  Place at = place(rank);
  for (const std::string& name : axes) {
    if (const auto axis = mesh().find(name)) at[*axis] = 0;
  }
  return rank_at_.at(at);
}

AxisNames Step::axes() const {
  AxisNames names;
  for (const Axis& axis : mesh().axes) names.push_back(axis.name);
  return mesh().wide(names);
}

AxisNames Step::axes(Role role) const {
  AxisNames names = axes();
  std::erase_if(names, [&](const std::string& name) { return mesh().axes[*mesh().find(name)].role != role; });
  return names;
}

const Strings& Step::keys(Kind kind) const {
  static const Strings kNone;
  const auto found = keys_by_kind_.find(kind);
  return found == keys_by_kind_.end() ? kNone : found->second;
}

std::vector<int> Step::holders(const std::string& key) const {
  std::vector<int> ranks;
  for (const auto& [rank, entry] : pieces(key)) {
    if (!entry->empty() && (ranks.empty() || ranks.back() != rank)) ranks.push_back(rank);
  }
  return ranks;
}

bool Step::has(const std::string& key) const { return !pieces(key).empty() && !pieces(key).front().entry->empty(); }

const std::vector<Piece>& Step::pieces(const std::string& key) const {
  static const std::vector<Piece> kNone;
  const auto found = pieces_.find(key);
  return found == pieces_.end() ? kNone : found->second;
}

DType Step::dtype(const std::string& key) const {
  DType narrowest = pieces(key).front().entry->stored.dtype;
  for (const auto& [rank, entry] : pieces(key)) {
    if (entry->stored.dtype != narrowest && !entry->empty() && narrower(entry->stored.dtype, narrowest))
      narrowest = entry->stored.dtype;
  }
  return narrowest;
}

std::vector<double> Step::values(const std::string& key, int rank) const {
  std::vector<double> found;
  const auto piece = std::ranges::find(pieces(key), rank, &Piece::rank);
  if (piece == pieces(key).end() || piece->entry->empty() || piece->entry->sketch) return found;
  const Entry* entry = piece->entry;
  for (Index i = 0; i < entry->stored.size(); ++i) found.push_back(entry->stored[i] * entry->scale);
  return found;
}

std::size_t Step::microbatches() const {
  std::size_t count = 0;
  for (Kind kind : {Kind::microbatch_loss, Kind::microbatch_tokens}) {
    if (has(key_of(kind))) count = std::max(count, values(key_of(kind), pieces(key_of(kind))[0].rank).size());
  }
  if (count > 0 || !first().collectives) return count;
  std::set<int> numbers;
  for (const Collective& call : *first().collectives) {
    if (call.microbatch.value_or(-1) >= 0) numbers.insert(*call.microbatch);
  }
  return numbers.size();
}

std::vector<int> Step::skipped() const {
  return ranks_where(records_, [](const Record& record) { return record.skipped; });
}

std::vector<int> Step::aborted() const {
  return ranks_where(records_, [](const Record& record) { return record.aborted.has_value(); });
}

}  // namespace gradparity::capture
