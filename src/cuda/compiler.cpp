#include "cuda/compiler.hpp"

#include <vector>

#include "core/errors.hpp"
#include "cuda/embedded_headers.hpp"
#include "cuda/kernels/architectures.cuh"
#include "cuda/nvrtc.hpp"

namespace onepass::cuda {
namespace {

std::vector<std::string> options_for(const KernelSource& source) {
  const bool is_hopper = source.architecture == architecture_of(90).name && source.imitated == 0;
  std::vector<std::string> options{
      "-arch=" + source.architecture,
      "-std=c++20",
      "-default-device",  // So that headers shared with the host need no annotations.
      "-Xptxas=-v",
      // The `mma.sync` loops have no registers to spare for a bold schedule.
      concat("-Xptxas=--register-usage-level=", is_hopper ? 10 : 3),
  };
  if (source.imitated != 0) options.push_back(concat("-DONEPASS_CAPABILITY=", source.imitated));
  return options;
}

void check_nvrtc(nvrtcResult result, const char* what) {
  if (result == NVRTC_SUCCESS) return;
  fail(ErrorCode::kInternal, "NVRTC failed while ", what, ": ",
       nvrtc().nvrtcGetErrorString(result));
}

class Program {
 public:
  explicit Program(const KernelSource& source) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const EmbeddedHeader& header : embedded_headers()) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    check_nvrtc(
        api_->nvrtcCreateProgram(&program_, source.text.c_str(), "kernel.cu",
                                 static_cast<int>(names.size()), texts.data(), names.data()),
        "reading a kernel");
  }
  ~Program() { api_->nvrtcDestroyProgram(&program_); }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  nvrtcResult compile(const std::vector<std::string>& options) {
    std::vector<const char*> arguments;
    arguments.reserve(options.size() + 1);
    for (const std::string& option : options) arguments.push_back(option.c_str());
    // Newer NVRTCs keep a cache of their own, for which they initialise the driver.
    if (api_->version.at_least({.major = 12, .minor = 9})) arguments.push_back("--no-cache");
    return api_->nvrtcCompileProgram(program_, static_cast<int>(arguments.size()),
                                     arguments.data());
  }

  [[nodiscard]] std::string log() const {
    std::string text = read(api_->nvrtcGetProgramLogSize, api_->nvrtcGetProgramLog);
    if (text.ends_with('\0')) text.pop_back();
    return text;
  }

  [[nodiscard]] std::string cubin() const {
    return read(api_->nvrtcGetCUBINSize, api_->nvrtcGetCUBIN);
  }

 private:
  [[nodiscard]] std::string read(auto get_size, auto get_bytes) const {
    std::size_t size = 0;
    check_nvrtc(get_size(program_, &size), "measuring its output");
    std::string bytes(size, '\0');
    check_nvrtc(get_bytes(program_, bytes.data()), "copying its output");
    return bytes;
  }

  const Nvrtc* api_ = &nvrtc();
  nvrtcProgram program_ = nullptr;
};

}  // namespace

CompiledKernel compile(const KernelSource& source) {
  Program program(source);
  if (const nvrtcResult result = program.compile(options_for(source)); result != NVRTC_SUCCESS) {
    require(!source.has_user_code, "a mask or score function does not compile:\n", program.log());
    fail(ErrorCode::kInternal, "NVRTC ", nvrtc().version.text(), " could not compile ", source.name,
         " (", nvrtc().nvrtcGetErrorString(result), "):\n", program.log());
  }
  return {.cubin = program.cubin(), .compiler_major = nvrtc().version.major, .log = program.log()};
}

std::string compilation_key(const KernelSource& source) {
  std::string key = concat("headers ", embedded_headers_digest(), "\noptions");
  for (const std::string& option : options_for(source)) key += " " + option;
  return key + "\n" + source.text;
}

}  // namespace onepass::cuda
