#include "harness/diagnose/evidence/found_loss.h"

#include "harness/diagnose/stage.h"

namespace gradparity::diagnose::evidence {

double late_factor(const Balance& balance) {
  const bool is_common = balance.unchecked.empty() && 2 * balance.failing().size() < balance.accounts.size();
  return is_common ? balance.factor / balance.usual : 1;
}

std::shared_ptr<const Step> at_final_scale(const std::shared_ptr<const Step>& step) {
  if (!step->first().found_loss) return step;
  const double factor = late_factor(balance_of(*step, {}));
  if (factor == 1) return step;
  std::vector<capture::Record> records = step->records();
  for (capture::Record& record : records) {
    for (capture::Entry& entry : record.entries) {
      const Kind kind = capture::kind(entry.key);
      if (kind == Kind::loss || kind == Kind::microbatch_loss || stage_of(kind) == Stage::backward)
        entry.scale *= factor;
    }
  }
  return std::make_shared<const Step>(std::move(records));
}

}  // namespace gradparity::diagnose::evidence
