// Turns each step's evidence into the judgement's tables, stages and power.
#pragma once

#include "harness/diagnose/evidence.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose {

namespace decision {
class Summary;
}

class Summary {
 public:
  explicit Summary(Judgement& judgement);

  void add(const Evidence& evidence);

  // Call once, after the last step and with the findings in place.
  void finish();

 private:
  std::shared_ptr<decision::Summary> current_;
};

}  // namespace gradparity::diagnose
