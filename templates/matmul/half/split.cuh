// The parts of a split sum wait in the workspace, and a second kernel adds them and runs the epilogue.
struct Panels {
  DEVICE void open() {}
};

DEVICE float* parts_of(const Arguments& args) { return reinterpret_cast<float*>(static_cast<char*>(args.workspace) + copied_bytes(args)); }

struct Results {
  const Arguments& args;
  const Tile& tile;

  DEVICE Results(const Arguments& args, const Tile& tile) : args(args), tile(tile) {}

  DEVICE void hand_over(const Sums& product, Panels&, Cursor<PANELS>&, int first_row) const {
    const Geometry geometry(args);
    int column = tile.column + threadIdx.x % 4 * 2;
#pragma unroll
    for (int p = 1; p < PRODUCTS; ++p) column += (tile.product == p) * geometry.ends[p - 1] * CLUSTER_N * TILE_N;
    float* part = parts_of(args) + tile.part * geometry.padded_outputs() + column;
#pragma unroll
    for (int i = 0; i < 2 * M_TILES; ++i) {
      const int m = tile.row + first_row + i / 2 * 64 + i % 2 * 8;
      float* row = part + (int64_t(tile.batch) * geometry.rows + m) * geometry.padded_columns();
#pragma unroll
      for (int j = 0; j < TILE_N / 8; ++j) store_global_if<2>(m < geometry.rows, row + 8 * j, {product.sums[i / 2][j][i % 2 * 2], product.sums[i / 2][j][i % 2 * 2 + 1]});
    }
  }
};

constexpr int ADDING = 128, ADDED = 4;  // threads, and the columns of each

template <class Product, int N>
DEVICE void add_and_finish(const Arguments& args, const float* parts, int batch, int m, int n) {
  const auto of_column = Product::OfColumn::template fetch<N>(args, batch, n);
  const auto of_element = Product::OfElement::template fetch<N>(args, batch, m, n);
  float sums[N] = {};
#pragma unroll 16
  for (int part = 0; part < SPLIT; ++part) {
    const Pack<float, N> terms = load<N>(parts + part * Geometry(args).padded_outputs());
#pragma unroll
    for (int e = 0; e < N; ++e) sums[e] += terms[e];
  }
#pragma unroll
  for (int e = 0; e < N; ++e) sums[e] = Product::scaled(args, sums[e], batch, m, n + e) + (HAS_BIAS ? Product::bias(args, n + e) : -0.f);
  Product::template finish<N>(args, batch, m, n, convert<Element>(sums), of_column, of_element);
}

__global__ void __launch_bounds__(ADDING) add_parts(const Arguments args) {
  await_earlier_launches();
  const Geometry geometry(args);
  const int64_t i = (int64_t(blockIdx.x) * ADDING + threadIdx.x) * ADDED, line = natural(i) / geometry.padded_columns();
  if (i >= geometry.padded_outputs()) return;
  int n = i - line * geometry.padded_columns();
  const int batch = natural(line) / geometry.rows, m = natural(line) % geometry.rows;
  with_product(geometry.locate(n), [&](auto product) {
    using Product = decltype(product);
    if (Product::VEC >= ADDED && Product::packs_fit(args)) {
      if (n < Product::columns(args)) add_and_finish<Product, min_of(ADDED, Product::VEC)>(args, parts_of(args) + i, batch, m, n);
    } else {
      for (int e = 0; e < ADDED && n + e < Product::columns(args); ++e) add_and_finish<Product, 1>(args, parts_of(args) + i + e, batch, m, n + e);
    }
  });
}

Error launch_adding(const Arguments& args, Stream stream) {
  return launch_early(add_parts, dim3(ceil_div(Geometry(args).padded_outputs(), ADDING * ADDED)), ADDING, 0, stream, args);
}
