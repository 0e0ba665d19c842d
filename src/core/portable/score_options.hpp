// What happens to q · k before the softmax.
#pragma once

#include "core/portable/views.hpp"

namespace onepass {

struct ScoreOptions {
  float scale = 1;
  float softcap = 0;  ///< 0: no cap.
  PerHeadView alibi_slopes;
  PerHeadView sinks;
};

}  // namespace onepass
