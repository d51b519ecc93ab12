// Several residual streams, and the mixing between them (mHC).
#include <algorithm>
#include <cmath>

#include "ops/row_wise.h"
#include "ops/sparse.h"

namespace rorqual::ops {
namespace {

constexpr int kMostStreams = 8;

int count_streams(const Rows& streams, int width) {
  require(
      width % kBlock == 0 && streams.width % width == 0 && streams.width <= kMostStreams * width,
      "the streams do not fit");
  return streams.width / width;
}

// A line is a row if (across, along) is (n, 1), and a column if it is (1, n).
void divide_by_sums(float* m, int n, int across, int along, float floor) {
  for (float* line = m; line < m + n * across; line += across) {
    float sum = 0;
    for (int j = 0; j < n; ++j) sum += line[j * along];
    for (int j = 0; j < n; ++j) line[j * along] /= sum + floor;
  }
}

}  // namespace

void spread_streams(Program& program, RowsRef out, RowsRef x) {
  check_floats(program, {x});
  const int n = count_streams(*out, x->width);
  append_row_wise(program, out, [x, n](const Pass&, int row, float* values) {
    for (int i = 0; i < n; ++i) values = std::copy_n(x->floats(row), x->width, values);
  });
}

void weigh_streams(Program& program, RowsRef out, RowsRef streams, RowsRef raw,
                   std::vector<float> base, std::vector<float> scale, int rounds, float floor,
                   float epsilon) {
  check_floats(program, {streams, raw});
  const int n = std::sqrt(out->width + 1) - 1, width = out->width, length = out->stride;
  require(n * (n + 2) == width && raw->width == width && base.size() == size_t(width) &&
              scale.size() == 3 && streams->width % kBlock == 0,
          "weigh_streams: the shapes differ");
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    const float* x = streams->floats(row);
    const float norm =
        1 / std::sqrt(pass.kernels.dot(x, x, streams->width) / streams->width + epsilon);
    float* m = values + 2 * n;
    for (int i = 0; i < length; ++i) {
      values[i] = i < width ? raw->floats(row)[i] * norm * scale[std::min(i / n, 2)] + base[i] : 0;
    }
    for (int i = 0; i < 2 * n; ++i) values[i] = -values[i];
    for (float* line = m; line < m + n * n; line += n) {
      const float peak = *std::max_element(line, line + n);
      for (int j = 0; j < n; ++j) line[j] -= peak;
    }
    pass.kernels.exponentiate(values, length, 0, 1, values);
    for (int i = 0; i < n; ++i) {
      values[i] = 1 / (1 + values[i]) + floor;
      values[n + i] = 2 / (1 + values[n + i]);
    }
    // Sinkhorn's rounds, which take the matrix toward one whose rows and columns each add up to 1.
    divide_by_sums(m, n, n, 1, 0);
    for (int i = 0; i < n * n; ++i) m[i] += floor;
    for (int round = 0; round < rounds; ++round) {
      if (round) divide_by_sums(m, n, n, 1, floor);
      divide_by_sums(m, n, 1, n, floor);
    }
  });
}

void merge_streams(Program& program, RowsRef out, RowsRef streams, RowsRef weights,
                   std::vector<float> fixed) {
  check_floats(program, {streams, weights});
  const int width = out->width, n = count_streams(*streams, width);
  require(weights ? weights->width >= n : fixed.size() == size_t(n),
          "merge_streams: the shapes differ");
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    const float* shares = weights ? weights->floats(row) : fixed.data();
    for (int i = 0; i < n; ++i) {
      pass.kernels.add_scaled(i ? values : nullptr, streams->floats(row) + i * width, shares[i],
                              width, values);
    }
  });
}

void update_streams(Program& program, RowsRef out, RowsRef streams, RowsRef y, RowsRef weights) {
  check_floats(program, {streams, y, weights});
  const int width = y->width, n = count_streams(*streams, width);
  require(out->width == streams->width && weights->width == n * (n + 2),
          "update_streams: the shapes differ");
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    const float *gains = weights->floats(row) + n, *m = gains + n;
    for (int j = 0; j < n; ++j, values += width) {
      pass.kernels.add_scaled(nullptr, y->floats(row), gains[j], width, values);
      for (int i = 0; i < n; ++i) {
        pass.kernels.add_scaled(values, streams->floats(row) + i * width, m[i * n + j], width,
                                values);
      }
    }
  });
}

}  // namespace rorqual::ops
