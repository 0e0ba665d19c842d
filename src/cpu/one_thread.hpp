// The CPU's team for the code in core/portable, which a GPU runs on many threads together.
#pragma once

namespace onepass::cpu {

struct OneThread {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  static int sum(int value) { return value; }
  static int least(int value) { return value; }
  static unsigned greatest(unsigned value) { return value; }
};

}  // namespace onepass::cpu
