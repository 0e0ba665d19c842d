// The specialization constants of forward.comp and decode.comp, in the order of `Config` in
// config.hpp, which explains them, and the sizes that follow from them.

layout(constant_id = 1) const int kQueryType = 0;
layout(constant_id = 2) const int kKeyType = 0;
layout(constant_id = 3) const int kValueType = 0;
layout(constant_id = 4) const int kBiasType = -1;
layout(constant_id = 5) const bool kDense = true;
layout(constant_id = 6) const bool kDenseBias = true;
layout(constant_id = 7) const bool kPaged = false;
layout(constant_id = 8) const bool kLatent = false;
layout(constant_id = 9) const bool kSoftcap = false;
layout(constant_id = 10) const bool kSlopes = false;

layout(local_size_x_id = 11) in;
layout(constant_id = 12) const int kSubgroupSize = 32;
layout(constant_id = 13) const int kWorkerLanes = 32;
layout(constant_id = 14) const int kWorkerRows = 16;
layout(constant_id = 15) const int kWorkerKeys = 16;
layout(constant_id = 16) const int kRowParts = 1;
layout(constant_id = 17) const int kKeyParts = 1;
layout(constant_id = 18) const int kValueParts = 1;
layout(constant_id = 19) const int kKeyPanels = 1;
layout(constant_id = 20) const int kKeyPanelDims = 64;
layout(constant_id = 21) const int kValuePanels = 1;
layout(constant_id = 22) const int kValuePanelDims = 64;
layout(constant_id = 23) const int kQuerySlabDims = 64;
layout(constant_id = 24) const int kOutputSlabDims = 64;
layout(constant_id = 25) const int kPanelType = 1;
layout(constant_id = 26) const int kPanelWords = 512;
layout(constant_id = 27) const int kStageWords = 1024;
layout(constant_id = 28) const int kResidentWords = 0;
layout(constant_id = 29) const int kM = 16;
layout(constant_id = 30) const int kN = 16;
layout(constant_id = 31) const int kK = 16;
layout(constant_id = 32) const int kRowRun = 0;
layout(constant_id = 33) const bool kInterleaved = false;
layout(constant_id = 34) const int kRounds = 1;
layout(constant_id = 35) const bool kStashesAhead = false;

const bool kBias = kBiasType >= 0;
const int kWorkers = kRowParts * kKeyParts * kValueParts;
const int kThreads = kWorkers * kWorkerLanes;
const int kRows = kRowParts * kWorkerRows;
const int kKeys = kKeyParts * kWorkerKeys;
const int kProductDims = kKeyPanels * kKeyPanelDims;
const int kValueDims = kValuePanels * kValuePanelDims;
/// Shared memory is addressed in words of 16 bytes. This many of a panel's values fill one.
const int kWordValues = kPanelType == kFloat32 ? 4 : 8;

/// Holds two panels during the loop, q before it and the output after it. Then come the queries,
/// if they stay here.
shared uvec4 stage[kStageWords + kResidentWords];

/// From one row to the next in shared memory, in words. Padding spreads a column over the banks.
#define PITCH(dims) ((dims) / kWordValues + kRowPadding)
const int kOutputPitch = kOutputSlabDims / 4 + 1;
