// Measuring errors, and saying where they are.
#pragma once

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <string>

#include "conformance/operands.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// The relative error of a short sum in float32.
constexpr double kSumError = 0x1p-20;

/// The greatest relative error of rounding to `dtype`.
inline double roundoff(DType dtype) {
  if (dtype == DType::kFloat32) return 0x1p-24;
  return dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
}

/// An error that no type's smallest numbers can avoid.
inline double underflow(DType dtype) { return dtype == DType::kFloat16 ? 0x1p-24 : 1e-12; }

struct Deviation {
  double actual = 0;
  double expected = 0;
  Index dim = 0;

  /// It is never NaN, which every comparison with a bound would pass over.
  [[nodiscard]] double error() const {
    if (actual == expected) return 0;
    return std::isnan(actual) || std::isnan(expected) ? kInfinity : std::abs(actual - expected);
  }
};

struct Location {
  Place place;
  Index sequence = -1;  ///< Negative for a padding row.
  Index token = 0;      ///< Within the sequence.
};

/// The sizes of one row of q, k or v.
struct Magnitude {
  double norm = 0;
  double largest = 0;
};

inline Magnitude magnitude_of(const Operands::Row& row) {
  Magnitude magnitude;
  for (const double element : row) {
    magnitude.norm += element * element;
    magnitude.largest = std::max(magnitude.largest, std::abs(element));
  }
  magnitude.norm = std::sqrt(magnitude.norm);
  return magnitude;
}

/// Gathers the wrong rows of one output into a message.
class Faults {
 public:
  void check(const Location& row, const Deviation& deviation, double bound) {
    if (deviation.error() <= bound) return;
    if (count_++ == 0 || deviation.error() > worst_.error()) {
      worst_row_ = row;
      worst_ = deviation;
      bound_ = bound;
    }
    nans_ += std::isnan(deviation.actual) ? 1 : 0;
    heads_.include(row.place.head);
    if (row.sequence < 0) {
      ++padding_;
    } else {
      sequences_.include(row.sequence);
      tokens_.include(row.token);
    }
  }

  [[nodiscard]] bool empty() const { return count_ == 0; }
  [[nodiscard]] const Location& worst_row() const { return worst_row_; }

  [[nodiscard]] std::string describe(const char* output, std::size_t rows) const {
    if (count_ == 0) return {};
    const Location& row = worst_row_;
    const std::string where =
        row.sequence < 0 ? concat("padding row ", row.place.token, " of entry ", row.place.entry)
                         : concat("sequence ", row.sequence, ", token ", row.token);
    return concat(output, ": error ", worst_.error(), " exceeds ", bound_, " at ", where, ", head ",
                  row.place.head, ", dim ", worst_.dim, std::setprecision(9), " (got ",
                  worst_.actual, ", expected ", worst_.expected, "). ", count_, " of ", rows,
                  " rows are wrong (", nans_, " NaN or unwritten, ", padding_,
                  " padding), in sequences ", sequences_.text(), ", tokens ", tokens_.text(),
                  ", heads ", heads_.text(), ". ");
  }

 private:
  struct Interval {
    Index low = std::numeric_limits<Index>::max();
    Index high = -1;

    void include(Index index) {
      low = std::min(low, index);
      high = std::max(high, index);
    }
    [[nodiscard]] std::string text() const { return high < 0 ? "none" : concat(low, "..", high); }
  };

  Index count_ = 0;
  Index nans_ = 0;
  Index padding_ = 0;
  Interval sequences_;
  Interval tokens_;
  Interval heads_;
  Location worst_row_;
  Deviation worst_;
  double bound_ = 0;
};

}  // namespace onepass::conformance
