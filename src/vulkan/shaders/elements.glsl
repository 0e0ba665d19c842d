// Reading and writing values of any type, a chunk of eight at a time.
//
// Reading has two halves, so that other work can hide its latency: `fetch` only starts the loads,
// and `decode` is the first to touch their results. No fetch may stand under a condition: the
// driver's compiler would wait for the load where the branches meet.

struct Chunk {
  vec4 low;
  vec4 high;
};

/// A chunk as memory holds it. All zeros decodes to zeros in every type.
struct Raw {
  uvec4 first;
  uvec4 second;
};
const Raw kZeros = Raw(uvec4(0), uvec4(0));

bool is_narrow(int dtype) { return kFloat8 <= dtype && dtype <= kInt4Pair; }
bool is_block(int dtype) { return dtype >= kQ80; }

uint load_short(uint64_t address) { return uint(Short(address).value); }

vec2 widen_pair(uint pair, int dtype) {
  if (dtype == kFloat16) return unpackHalf2x16(pair);
  return uintBitsToFloat(uvec2(pair << 16, pair & 0xffff0000u));
}

float load_float(uint64_t address, int dtype) {
  if (dtype == kFloat32) return uintBitsToFloat(Word(address).value);
  return widen_pair(load_short(address), dtype).x;
}

// A block of ggml's holds 32 values: a float16 scale, in some types a float16 minimum and a word of
// fifth bits, and then the integers. Values 16 apart share a byte, but in q8_0.

bool has_minimum(int dtype) { return dtype == kQ41 || dtype == kQ51; }
bool has_fifth_bits(int dtype) { return dtype == kQ50 || dtype == kQ51; }

uint fifth_bits_offset(int dtype) { return has_minimum(dtype) ? 4 : 2; }
uint header_bytes(int dtype) { return fifth_bits_offset(dtype) + (has_fifth_bits(dtype) ? 4 : 0); }

/// Blocks are aligned to two bytes only, and a short load would be widened at once. So this loads
/// the aligned words that hold each field, and keeps how far past such a word the block starts.
Raw fetch_from_block(uint64_t row, int chunk, int dtype, int block_stride) {
  const uint64_t block = advanced(row, chunk >> 2, block_stride);
  const uint skew = uint(block) & 2;
  const uint64_t words = block - skew;  // A mask would crash lavapipe at 16 lanes.
  const uint quarter = chunk & 3;
  const uint integers = skew + header_bytes(dtype) + 8 * (dtype == kQ80 ? quarter : quarter & 1);
  const uint64_t first = words + (integers & ~3);
  Raw raw = kZeros;
  raw.first = uvec4(Word(first).value, Word(first + 4).value,
                    Word(words + (integers + 6 & ~3)).value, skew);
  raw.second.x = Word(words).value;
  if (has_minimum(dtype)) raw.second.y = Word(words + 2 * skew).value;
  if (has_fifth_bits(dtype))
    raw.second.z = Word(words + (skew + fifth_bits_offset(dtype) + quarter & ~3)).value;
  return raw;
}

/// Values `8 * chunk` on of a row of `size` values. `dense` promises that the whole chunk is there,
/// and aligned.
Raw fetch(uint64_t row, int chunk, int size, int dtype, int dim_stride, bool dense) {
  if (is_block(dtype)) return fetch_from_block(row, chunk, dtype, dim_stride);
  Raw raw = kZeros;
  const int bits = dtype == kFloat32 ? 32 : dtype == kInt4Pair ? 4 : is_narrow(dtype) ? 8 : 16;
  if (dense) {
    const uint64_t address = row + uint(chunk * bits);
    if (bits == 4) raw.first.x = Word(address).value;
    if (bits == 8) raw.first.xy = TwoWords(address).value;
    if (bits >= 16) raw.first = FourWords(address).value;
    if (bits == 32) raw.second = FourWords(address + 16).value;
    return raw;
  }
  UNROLLED (i, kChunk) {
    const int dim = chunk * kChunk + i;
    if (i * bits % 8 != 0) continue;
    const uint64_t address = advanced(row, min(dim, size - 1) >> (bits == 4 ? 1 : 0), dim_stride);
    const uint loaded = bits == 32   ? Word(address).value
                        : bits == 16 ? load_short(address)
                                     : uint(Byte(address).value);
    const uint element = dim < size ? loaded : 0;
    const int word = i * bits / 32;
    if (word < 4) raw.first[word & 3] |= element << (i * bits % 32);
    if (word >= 4) raw.second[word & 3] = element;
  }
  return raw;
}

/// Each byte less `zero`. A byte put into a float's low digits needs no conversion, which is slow.
vec4 centred(uint bytes, float zero) {
  const uvec4 digits = uvec4(bytes, bytes, bytes >> 16, bytes >> 16) & uvec2(0xff, 0xff00).xyxy;
  const vec4 base = vec2(1 << 23, 1 << 15).xyxy;
  precise vec4 values = uintBitsToFloat(digits | floatBitsToUint(base)) - (base + zero);
  return values;
}

/// Takes each byte, from 0 to 15, to iq4_nl's level plus 128.
uint levels_of(uint codes) {
  const uvec4 table = uvec4(0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5);
  uint levels = 0;
  UNROLLED (i, 4) {
    const uint code = codes >> 8 * i;
    const uvec2 half_table = (code & 8) == 0 ? table.xy : table.zw;
    levels |= ((code & 4) == 0 ? half_table.x : half_table.y) >> 8 * (code & 3) << 24 >> 24 - 8 * i;
  }
  return levels;
}

Chunk decode_block(Raw raw, int chunk, int dtype) {
  const uint skew = raw.first.w;
  uvec2 bytes =
      skew == (header_bytes(dtype) & 2) ? raw.first.xy : raw.first.xy >> 16 | raw.first.yz << 16;
  bytes = dtype == kQ80 ? bytes ^ 0x80808080u : bytes >> 2 * (chunk & 2) & 0x0f0f0f0fu;
  if (has_fifth_bits(dtype)) {
    const uint bits = raw.second.z >> 8 * (skew + fifth_bits_offset(dtype) + chunk & 3);
    // The product puts bit i at bit 4 of byte i.
    bytes |= (uvec2(bits, bits >> 4) & 15) * 0x02040810u & 0x10101010u;
  }
  if (dtype == kIq4Nl) bytes = uvec2(levels_of(bytes.x), levels_of(bytes.y));
  const float zero = has_minimum(dtype) ? 0 : dtype == kQ40 ? 8 : dtype == kQ50 ? 16 : 128;
  const float scale = unpackHalf2x16(raw.second.x >> 8 * skew).x;
  const Chunk scaled = Chunk(scale * centred(bytes.x, zero), scale * centred(bytes.y, zero));
  if (!has_minimum(dtype)) return scaled;
  const float minimum = unpackHalf2x16(raw.second.y >> 16 - 8 * skew).x;
  return Chunk(scaled.low + minimum, scaled.high + minimum);
}

vec4 widen_float8(uint bytes) {
  const uvec4 each = uvec4(bytes) >> uvec4(0, 8, 16, 24);
  const uvec4 digits = each & 0x7f;
  vec4 size = mix(uintBitsToFloat(digits + (120 << 3) << 20), vec4(digits) / 512,
                  lessThan(digits, uvec4(8)));
  size = mix(size, uintBitsToFloat(uvec4(0x7fc00000)), equal(digits, uvec4(0x7f)));
  return uintBitsToFloat(floatBitsToUint(size) | (each & 0x80) << 24);
}

/// A narrow type's scale is `raw.second.x`.
Chunk decode(Raw raw, int chunk, int dtype) {
  if (dtype == kFloat32) return Chunk(uintBitsToFloat(raw.first), uintBitsToFloat(raw.second));
  if (is_block(dtype)) return decode_block(raw, chunk, dtype);
  const uvec4 words = raw.first;
  if (!is_narrow(dtype)) {
    return Chunk(vec4(widen_pair(words.x, dtype), widen_pair(words.y, dtype)),
                 vec4(widen_pair(words.z, dtype), widen_pair(words.w, dtype)));
  }
  Chunk values;
  if (dtype == kFloat8) {
    values = Chunk(widen_float8(words.x), widen_float8(words.y));
  } else if (dtype == kInt8) {
    values = Chunk(centred(words.x ^ 0x80808080u, 128), centred(words.y ^ 0x80808080u, 128));
  } else {
    const vec4 even = centred(words.x & 0x0f0f0f0fu ^ 0x08080808u, 8);
    const vec4 odd = centred(words.x >> 4 & 0x0f0f0f0fu ^ 0x08080808u, 8);
    values = Chunk(vec4(even.xy, odd.xy).xzyw, vec4(even.zw, odd.zw).xzyw);
  }
  const float scale = uintBitsToFloat(raw.second.x);
  return Chunk(scale * values.low, scale * values.high);
}

/// To nearest, and ties to even. `packHalf2x16` may flush subnormals.
uvec4 narrow(vec4 values, int dtype) {
  const uvec4 bits = floatBitsToUint(values);
  const uvec4 size = bits & 0x7fffffff;
  const bvec4 is_nan = greaterThan(size, uvec4(0x7f800000));
  if (dtype == kBFloat16) return mix(bits + 0x7fff + (bits >> 16 & 1) >> 16, uvec4(0x7fc0), is_nan);
  const uvec4 normal = min(size - (112 << 23) + 0xfff + (size >> 13 & 1) >> 13, 0x7c00);
  const uvec4 subnormal = uvec4(roundEven(abs(values) * float(1 << 24)));
  const uvec4 number = mix(normal, subnormal, lessThan(size, uvec4(113 << 23)));
  return bits >> 16 & 0x8000 | mix(number, uvec4(0x7e00), is_nan);
}

uvec4 narrow_chunk(Chunk values, int dtype) {
  const uvec4 low = narrow(values.low, dtype);
  const uvec4 high = narrow(values.high, dtype);
  return uvec4(low.xz | low.yw << 16, high.xz | high.yw << 16);
}

/// Writes what lies inside a row of `size` values.
void store(uint64_t row, int chunk, int size, int dtype, int dim_stride, Chunk values) {
  const int bytes = dtype == kFloat32 ? 4 : 2;
  const uint64_t address = advanced(row, chunk * kChunk, dim_stride);
  const int count = min(size - chunk * kChunk, kChunk);
  const uvec4 first = bytes == 4 ? floatBitsToUint(values.low) : narrow_chunk(values, dtype);
  const uvec4 second = floatBitsToUint(values.high);
  if (count == kChunk && dim_stride == bytes && (uint(address) & 15) == 0) {
    FourWords(address).value = first;
    if (bytes == 4) FourWords(address + 16).value = second;
    return;
  }
  UNROLLED (i, kChunk) {
    if (i >= count) continue;
    const uint64_t element = advanced(address, i, dim_stride);
    if (bytes == 4) Word(element).value = i < 4 ? first[i & 3] : second[i & 3];
    if (bytes == 2) Short(element).value = uint16_t(first[i >> 1] >> 16 * (i & 1));
  }
}
