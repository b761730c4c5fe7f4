constexpr int PANEL = 64;

// A ring of panels: the rounded products of TILE_M rows and 64 columns, on their way to the epilogue.
struct Panels {
  alignas(128) Element rows[PANELS][TILE_M][PANEL];
  Barrier full[PANELS], empty[PANELS];

  DEVICE void open() {
    if (threadIdx.x < PANELS) full[threadIdx.x].init(COMPUTING), empty[threadIdx.x].init(FINISHING);
  }

  // The 16-byte chunks of a row are swizzled, so that eight rows cover all banks at any one column.
  DEVICE Element* at(int panel, unsigned row, unsigned column) { return rows[panel][row] + (column ^ row % 8 * 8); }
};

// What becomes of a warp's sums. It is made before them, so that the bias arrives meanwhile.
struct Results {
  const Arguments& args;
  const Tile& tile;
  uint32_t bias[TILE_N / PANEL];  // a lane holds two columns of each panel

  DEVICE Results(const Arguments& args, const Tile& tile) : args(args), tile(tile) {
    with_product(tile.product, [&](auto product) {
      const auto at = [&](int column) { return product.bias(args, min(tile.column + column, product.columns(args) - 1)); };
#pragma unroll
      for (int p = 0; p < TILE_N / PANEL; ++p) bias[p] = Element::pair(at(p * PANEL + threadIdx.x % 32 * 2), at(p * PANEL + threadIdx.x % 32 * 2 + 1));
    });
  }

  DEVICE void hand_over(const Sums& product, Panels& panels, Cursor<PANELS>& cursor, int first_row) const {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int p = 0; p < TILE_N / PANEL; ++p, cursor.advance()) {
      panels.empty[cursor.stage].wait(cursor.parity ^ 1);
#pragma unroll
      for (int j = 0; j < PANEL / 8; ++j) {
        const uint32_t biases = HAS_BIAS ? __shfl_sync(0xFFFFFFFFu, bias[p], 4 * j + t) : 0;
#pragma unroll
        for (int i = 0; i < 2 * M_TILES; ++i) {
          const int row = first_row + i / 2 * 64 + i % 2 * 8, column = 8 * j + 2 * t;
          const auto result = [&](int e) {
            const int m = min(tile.row + row, Sizes(args).rows - 1), n = min(tile.column + p * PANEL + column + e, Product<0>::columns(args) - 1);
            const float sum = Product<0>::scaled(args, product.sums[i / 2][p * PANEL / 8 + j][i % 2 * 2 + e], tile.batch, m, n);
            return HAS_BIAS ? sum + (e ? Element::high(biases) : Element::low(biases)) : sum;
          };
          *reinterpret_cast<uint32_t*>(panels.at(cursor.stage, row, column)) = Element::pair(result(0), result(1));
        }
      }
      panels.full[cursor.stage].arrive();
    }
  }
};

// A thread keeps to N columns of a panel, so what follows from them alone is computed once for PACKS rows. It loads
// the operands of its next step before it waits for, and works on, those of this one.
template <class Product, int N>
DEVICE void finish_in_packs(Panels& panels, Cursor<PANELS>& cursor, const Arguments& args, const Tile& tile) {
  constexpr int ACROSS = min_of(PANEL / N, 32), DOWN = FINISHING / ACROSS, STEPS_DOWN = ceil_div(TILE_M, DOWN * Product::PACKS);
  constexpr int PACKS = ceil_div(TILE_M, DOWN * STEPS_DOWN), STEPS_OF_PANEL = PANEL / (ACROSS * N) * STEPS_DOWN, STEPS = TILE_N / PANEL * STEPS_OF_PANEL;
  const unsigned thread = threadIdx.x - COMPUTING;
  const int rows = min(Sizes(args).rows, tile.row + TILE_M), columns = Product::columns(args);
  const auto n_of = [&](unsigned step) { return int(tile.column + (step / STEPS_DOWN * ACROSS + thread % ACROSS) * N); };
  const auto row_of = [&](unsigned step, int pack) { return int((step % STEPS_DOWN * PACKS + pack) * DOWN + thread / ACROSS); };

  struct Operands {
    typename Product::OfColumn::template Loads<N> of_column;
    typename Product::OfElement::template Loads<N> of_element[PACKS];
  };
  const auto fetch = [&](unsigned step) {
    const int n = min(n_of(step), columns - N);
    Operands operands;
    operands.of_column = Product::OfColumn::template fetch<N>(args, tile.batch, n);
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack)
      operands.of_element[pack] = Product::OfElement::template fetch<N>(args, tile.batch, min(tile.row + row_of(step, pack), rows - 1), n);
    return operands;
  };

  Operands next = fetch(0);
#pragma unroll 1
  for (unsigned step = 0; step < STEPS; ++step) {
    const Operands operands = next;
    if (step + 1 < STEPS) next = fetch(step + 1);
    if (step % STEPS_OF_PANEL == 0) panels.full[cursor.stage].wait(cursor.parity);
    const auto finish_pack = [&](int pack) {
      const Held<Element, N> value = load<N>(panels.at(cursor.stage, row_of(step, pack), natural(n_of(step)) % PANEL));
      Product::template finish<N>(args, tile.batch, tile.row + row_of(step, pack), n_of(step), value, operands.of_column, operands.of_element[pack]);
    };
    // Each pack lies inside the test of the one before, where the compiler lets it use what that has computed.
    if (n_of(step) < columns)
#pragma unroll
      for (int pack = 0; pack < PACKS; ++pack) {
        if (tile.row + row_of(step, pack) >= rows) break;
        finish_pack(pack);
      }
    if ((step + 1) % STEPS_OF_PANEL == 0) panels.empty[cursor.stage].arrive(), cursor.advance();
  }
}

// The eight elements from `shift` on, of sixteen. Choices keep them in registers, which an index would not.
DEVICE Held<Element, 8> shifted(const Held<Element, 8>& low, const Held<Element, 8>& high, unsigned shift) {
  uint32_t words[8];
  Held<Element, 8> pack;
#pragma unroll
  for (int w = 0; w < 4; ++w) words[w] = low.words[w], words[w + 4] = high.words[w];
#pragma unroll
  for (int w = 0; w < 6; ++w) words[w] = shift & 4 ? words[w + 2] : words[w];
#pragma unroll
  for (int w = 0; w < 5; ++w) words[w] = shift & 2 ? words[w + 1] : words[w];
#pragma unroll
  for (int w = 0; w < 4; ++w) pack.words[w] = (uint64_t(words[w + 1]) << 32 | words[w]) >> shift % 2 * 16;
  return pack;
}

// Rows of an odd length, such as a vocabulary's, start anywhere. A span of a row is then packs that are aligned in
// memory, and eight single elements around those. Its ends write parts of sectors, so it is the whole tile's if that fits.
template <class Product>
DEVICE void finish_in_shifted_packs(Panels& panels, Cursor<PANELS>& cursor, const Arguments& args, const Tile& tile) {
  constexpr unsigned SPAN = PANELS * PANEL >= TILE_N ? TILE_N : PANEL, ACROSS = SPAN / 8, DOWN = FINISHING / ACROSS;
  const unsigned thread = threadIdx.x - COMPUTING, own = thread % ACROSS, rows = min(Sizes(args).rows - tile.row, TILE_M);
#pragma unroll 1
  for (int n = tile.column; n < tile.column + TILE_N; n += SPAN) {
    const auto at = [&](unsigned row, unsigned column) { return panels.at((cursor.stage + column / PANEL) % PANELS, row, column % PANEL); };
    Cursor<PANELS> ahead = cursor;
    for (int p = 0; p < SPAN / PANEL; ++p, ahead.advance()) panels.full[ahead.stage].wait(ahead.parity);
#pragma unroll 2
    for (unsigned row = thread < DOWN * ACROSS ? thread / ACROSS : rows; row < rows; row += DOWN) {
      const unsigned m = tile.row + row, shift = -unsigned(Product::offset(args, tile.batch, m, n)) % 8;
      const unsigned single = own < shift ? own : SPAN - 8 + own % 8, first = 8 * min(own, ACROSS - 2);
      const Held<Element, 8> pack = shifted(load<8>(at(row, first)), load<8>(at(row, first + 8)), shift);
      const Held<Element, 1> element = load<1>(at(row, single));
      if (own < ACROSS - 1) Product::template finish<8>(args, tile.batch, m, n + first + shift, pack, {}, {});
      if (own < 8) Product::template finish<1>(args, tile.batch, m, n + single, element, {}, {});
    }
    for (int p = 0; p < SPAN / PANEL; ++p, cursor.advance()) panels.empty[cursor.stage].arrive();
  }
}

DEVICE void finish(Panels& panels, Cursor<PANELS>& cursor, const Arguments& args, const Tile& tile) {
  with_product(tile.product, [&](auto product) {
    using Product = decltype(product);
    if constexpr (Product::SHIFTS_PACKS)
      if (tile.column + TILE_N <= Product::columns(args)) return finish_in_shifted_packs<Product>(panels, cursor, args, tile);
    if (Product::packs_fit(args)) finish_in_packs<Product, Product::VEC>(panels, cursor, args, tile);
    else finish_in_packs<Product, 1>(panels, cursor, args, tile);
  });
}
