#include "harness/diagnose/evidence/found_loss.h"

#include "harness/diagnose/evidence/balance.h"
#include "harness/diagnose/stage.h"

namespace gradparity::diagnose::evidence {

std::shared_ptr<const Step> at_final_scale(const std::shared_ptr<const Step>& step) {
  if (!step->first().found_loss) return step;
  const Balance balance = balance_of(*step, {});
  const bool is_common = balance.unchecked.empty() && 2 * balance.failing().size() < balance.accounts.size();
  if (!is_common || balance.factor == balance.usual) return step;
  std::vector<capture::Record> records = step->records();
  for (capture::Record& record : records) {
    for (capture::Entry& entry : record.entries) {
      const Kind kind = capture::kind(entry.key);
      if (kind == Kind::loss || kind == Kind::microbatch_loss || stage_of(kind) == Stage::backward)
        entry.scale *= balance.factor / balance.usual;
    }
  }
  return std::make_shared<const Step>(std::move(records));
}

}  // namespace gradparity::diagnose::evidence
