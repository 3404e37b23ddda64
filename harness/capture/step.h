// All ranks' records of one step.
#pragma once

#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "harness/capture/record.h"

namespace gradparity::capture {

struct Piece {
  int rank = 0;
  const Entry* entry = nullptr;
};

struct Contributed {
  int rank = 0;
  const Contribution* contribution = nullptr;
};

class Step {
 public:
  // One record per rank, in order. Throws InputError if they contradict each other.
  explicit Step(std::vector<Record> records);
  Step(const Step&) = delete;  // pieces point into the records
  Step& operator=(const Step&) = delete;

  Index number() const { return first().step; }
  const Record& first() const { return records_.front(); }
  bool is_launched() const { return first().recorded_by == kLauncher; }  // by `check` or `record`
  const std::vector<Record>& records() const { return records_; }
  const Mesh& mesh() const { return first().mesh; }
  int ranks() const { return static_cast<int>(records_.size()); }
  const Place& place(int rank) const { return records_[rank].place; }

  // The rank with index 0 on these axes, and the place of `rank` on the others. It stands for their group.
  int leader(int rank, const AxisNames& axes) const;
  AxisNames axes() const;           // those with more than one rank
  AxisNames axes(Role role) const;  // likewise
  AxisNames axes(AxisProperty property) const { return mesh().axes_that(property); }

  // The ranks that store some of the key, in ascending order.
  std::vector<int> holders(const std::string& key) const;

  // The keys of one kind, in the order in which the step produced them. Those that no rank stores are left out,
  // and so are the rows, scalars and partial values that an aborted rank never got to.
  const Strings& keys(Kind kind) const;
  const Strings& keys() const { return keys_; }
  bool has(const std::string& key) const;

  // Every entry of the key, by rank; the empty and absent ones come last.
  const std::vector<Piece>& pieces(const std::string& key) const;

  // The narrowest dtype in which a rank stores the key, which must be there.
  DType dtype(const std::string& key) const;
  const Shape& shape(const std::string& key) const { return pieces(key).front().entry->shape; }

  // A small tensor as one rank has it, scaled; empty if it has none.
  std::vector<double> values(const std::string& key, int rank) const;

  // The most microbatches that a stage recorded; 0 if none says.
  std::size_t microbatches() const;

  // Whether some entry is a sketch.
  bool has_sketches() const { return has_sketches_; }

  // The gradients' keys that have contributions, and those of one key by rank.
  const Strings& contributed() const { return contributed_; }
  const std::vector<Contributed>& contributions(const std::string& key) const;

  // Whether the parameter's optimizer left this step to another.
  bool was_not_stepped(const std::string& name) const { return not_stepped_.contains(name); }

  std::vector<int> skipped() const;  // ranks
  std::vector<int> aborted() const;  // ranks
  bool has_stepped() const { return std::ssize(skipped()) < ranks() && aborted().empty(); }

 private:
  void forget_unfinished();
  void index_contributions();

  std::vector<Record> records_;
  std::map<Place, int> rank_at_;
  Strings keys_;
  std::map<Kind, Strings> keys_by_kind_;
  std::unordered_map<std::string, std::vector<Piece>> pieces_;
  bool has_sketches_ = false;
  std::set<std::string> not_stepped_;
  Strings contributed_;
  std::unordered_map<std::string, std::vector<Contributed>> contributions_;
};

// Throws InputError if the two cannot be files of one run.
void check_same_run(const Record& a, const Record& b);

// Whether the two lie apart on an axis that splits the model.
bool hold_other_parts(const Record& a, const Record& b);

// Gives every record the precision and the clips of the whole model.
void join_parts(std::vector<Record>& records);

}  // namespace gradparity::capture
