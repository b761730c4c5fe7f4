// TMA's im2col mode: 64 channels of one tap, for a run of windows that goes on from line to line and from image to image.
// Padding arrives as zeros. An image's sizes are its channels, width, height and batch, and its pixels lie `pitch` apart.
struct Window {
  int kernel, stride, dilation, pad;

  // How far beyond the last pixel a window may start.
  constexpr int overhang() const { return pad - (kernel - 1) * dilation; }
};

#ifdef __CUDACC__
using PixelMap = CUtensorMap;

Error describe_pixels(PixelMap& map, const Element* base, const int64_t (&sizes)[4], int64_t pitch, Window across, Window down, int windows) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeIm2col)>(driver_function("cuTensorMapEncodeIm2col"));
  const cuuint64_t extents[] = {cuuint64_t(sizes[0]), cuuint64_t(sizes[1]), cuuint64_t(sizes[2]), cuuint64_t(sizes[3])};
  const cuuint64_t bytes = pitch * sizeof(Element), strides[] = {bytes, bytes * extents[1], bytes * extents[1] * extents[2]};
  const cuuint32_t steps[] = {1, cuuint32_t(across.stride), cuuint32_t(down.stride), 1};
  const int lower[] = {-across.pad, -down.pad}, upper[] = {across.overhang(), down.overhang()};
  return encode_in_context([&] {
    return encode && !encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<Element*>(base), extents, strides, lower, upper, TILE_K, windows, steps,
                             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

// `at` is the first channel and the corner of the first window. The tap lies `right` and `down` of each corner.
DEVICE void copy_pixels(void* to, const PixelMap& map, const int (&at)[4], uint16_t right, uint16_t down, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, { %3, %4, %5, %6 }], [%2], { %7, %8 };"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&landed)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(right), "h"(down) : "memory");
}
#else
struct PixelMap {
  const Element* base;
  int64_t sizes[4], pitch;
  Window across, down;
  int windows;
};

Error describe_pixels(PixelMap& map, const Element* base, const int64_t (&sizes)[4], int64_t pitch, Window across, Window down, int windows) {
  map = {base, {sizes[0], sizes[1], sizes[2], sizes[3]}, pitch, across, down, windows};
  return nullptr;
}

void copy_pixels(void* to, const PixelMap& map, const int (&at)[4], int right, int down, Barrier& landed) {
  const auto [channels, width, height, images] = map.sizes;
  int x = at[1], y = at[2], image = at[3];
  for (int window = 0; window < map.windows; ++window) {
    const bool is_inside = within(x + right, width) && within(y + down, height) && image < images;
    const Element* pixel = map.base + ((image * height + y + down) * width + x + right) * map.pitch;
    for (int k = 0; k < TILE_K; k += 8) {
      char* chunk = host::swizzled(static_cast<char*>(to) + 2 * (window * TILE_K + k));
      const int bytes = is_inside * 2 * max(0, min(8, channels - at[0] - k));
      if (bytes) landed.owe({chunk, pixel + at[0] + k, bytes}, true);
      if (bytes < 16) landed.owe({chunk + bytes, nullptr, 16 - bytes}, true);
    }
    if ((x += map.across.stride) < width + map.across.overhang()) continue;
    x = -map.across.pad;
    if ((y += map.down.stride) >= height + map.down.overhang()) y = -map.down.pad, ++image;
  }
}
#endif
