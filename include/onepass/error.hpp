// The one exception that the library throws.
#pragma once

#include <stdexcept>
#include <string>

namespace onepass {

enum class ErrorCode : int {
  kInvalidArgument = 1,  ///< The call breaks a rule. Nothing was written.
  kUnsupported = 2,      ///< A valid call that this device cannot serve. Nothing was written.
  kUnavailable = 3,      ///< A driver or library is missing. The message says what to install.
  kInternal = 4,         ///< The driver or the kernel compiler failed.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace onepass
