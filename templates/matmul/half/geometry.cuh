struct Tile {
  int product, batch, part, row, column, first_k_tile, end_k_tile;
};

// The products' tiles lie side by side. Sizes that do not vary are literals here, and fold into the code.
struct Geometry : Sizes {
  int ends[PRODUCTS];  // of each product's columns, counted in the tiles of a cluster

  HOST_DEVICE explicit Geometry(const Arguments& args) : Sizes(args) {
    int end = 0;
    for_each_product([&](auto product) { ends[product.NUMBER] = end += ceil_div(product.columns(args), CLUSTER_N * TILE_N); });
  }

  HOST_DEVICE int k_tiles_of_tap() const { return ceil_div(depth, TILE_K); }
  HOST_DEVICE int row_tiles() const { return ceil_div(rows, CLUSTER_M * TILE_M); }
  HOST_DEVICE int column_tiles() const { return ends[PRODUCTS - 1]; }
  HOST_DEVICE int64_t cluster_tiles() const { return int64_t(batches) * SPLIT * row_tiles() * column_tiles(); }
  HOST_DEVICE int padded_columns() const { return column_tiles() * CLUSTER_N * TILE_N; }
  HOST_DEVICE int64_t padded_outputs() const { return int64_t(batches) * rows * padded_columns(); }

  // A column of all products as a product and a column of its own.
  DEVICE int locate(int& column) const {
    int product = 0, first = 0;
#pragma unroll
    for (int p = 1; p < PRODUCTS; ++p)
      if (column >= ends[p - 1] * CLUSTER_N * TILE_N) product = p, first = ends[p - 1] * CLUSTER_N * TILE_N;
    column -= first;
    return product;
  }

  // Across a group of column tiles, then down the rows, then on to the next group.
  DEVICE Tile tile(unsigned index) const {
    const unsigned plane = row_tiles() * column_tiles(), layer = index / plane, in_plane = index % plane;
    const unsigned group = min(GROUP, column_tiles()), first = in_plane / (group * row_tiles()) * group, in_group = in_plane - first * row_tiles();
    const unsigned width = column_tiles() % group ? min(group, column_tiles() - first) : group;
    const int part = layer % SPLIT, row = (in_group / width * CLUSTER_M + (CLUSTER_M > 1 ? blockIdx.y : 0)) * TILE_M;
    int column = ((first + in_group % width) * CLUSTER_N + (CLUSTER_N > 1 ? blockIdx.y : 0)) * TILE_N;
    const int product = locate(column);
    const auto start = [&](int64_t of_part) { return int(TAPS * k_tiles_of_tap() * of_part / SPLIT); };
    return {product, int(layer / SPLIT), part, row, column, start(part), start(part + 1)};
  }
};

using Sums = HalfProduct<ENGINE, ARITHMETIC, M_TILES, TILE_N>;
