// Rotary position embeddings (RoPE), fused with the RMSNorm of each head of the queries and the keys, and with the
// scale of the queries.
#include "tensor.cuh"

// Writes each token's cosines and then its sines. The shape is [tokens, pairs]. `table_of_token` may be null.
extern "C" __global__ void rope_angles(Shape shape, Tensor out, const u32* positions, Tensor frequencies,
                                       const u32* table_of_token, float magnitude) {
  Cell c(shape);
  u64 table = c.count && table_of_token ? table_of_token[c.row] : 0;
  for (int i = 0; i < c.count; i++) {
    float angle = float(positions[c.row]) * frequencies.get(table * shape.cols + c.col + i);
    out.set(c.at + c.row * shape.cols + i, magnitude * cosf(angle));
    out.set(c.at + (c.row + 1) * shape.cols + i, magnitude * sinf(angle));
  }
}

enum RopeStyle : u32 { NO_ROPE, ROTATE_HALF, INTERLEAVED };

// src/cuda/rope.rs declares the same layout.
struct QkNormRope {
  Tensor qk, q_weight, k_weight, angles;
  // `scale_positions` is null if the queries are not scaled.
  const u32* scale_positions;
  float scale_beta;
  u32 scale_period;
  float q_eps, k_eps;
  u32 heads, query_heads, head_dim, front_width, has_norms;
  RopeStyle style;
};

// A head has two segments. With ROTATE_HALF, the front is the `front_width` values that rotate, and the back is the
// rest. Otherwise the front is the whole head. A thread holds eight values of one segment's first half, and the same
// eight of its second half.
struct Halves {
  Vec8 first, second;
};

// One thread's place in a head. A launch has the shape [tokens · heads, 8 · lanes], where `lanes` is the power of two
// of neighbouring threads that share a head. If they are more than a warp, they are the whole block. Threads with no
// values still take part in the sums.
struct HeadPart {
  u32 token, head, col, half;
  int lanes, first_count, second_count;
  bool is_in_front;

  __device__ HeadPart(Shape shape, const QkNormRope& op) {
    Cell c(shape);
    token = u32(c.row) / op.heads;
    head = u32(c.row) % op.heads;
    lanes = shape.cols / 8;

    u32 lane = u32(c.col) / 8;
    u32 front_lanes = (op.front_width + 15) / 16;
    is_in_front = lane < front_lanes;
    u32 width = is_in_front ? op.front_width : op.head_dim - op.front_width;
    u32 offset = 8 * (is_in_front ? lane : lane - front_lanes);
    col = is_in_front ? offset : op.front_width + offset;
    half = (width + 1) / 2;
    first_count = c.count && offset < half ? within(offset, half) : 0;
    second_count = c.count && half + offset < width ? within(half + offset, width) : 0;
  }

  // Loads this thread's part of the head that starts at element `start`.
  __device__ Halves load(Tensor from, u64 start) const {
    return {from.load(start + col, first_count), from.load(start + half + col, second_count)};
  }

  __device__ void store(Tensor to, u64 start, Halves x) const {
    to.store(start + col, first_count, x.first);
    to.store(start + half + col, second_count, x.second);
  }

  // Returns the index of the head's first element in a matrix that has the shape of `op.qk`.
  __device__ u64 start_in(Tensor matrix, const QkNormRope& op) const { return matrix.index(token, head * op.head_dim); }

  // Returns mean(a·b) over the whole head.
  __device__ float mean_product(Halves a, Halves b, const QkNormRope& op) const {
    float sum = 0.0f;
    EACH(i, 8) sum += a.first[i] * b.first[i] + a.second[i] * b.second[i];
    return (lanes > 32 ? block_sum(sum) : warp_sum(sum, lanes)) / float(op.head_dim);
  }

  __device__ float inverse_rms(Halves x, const QkNormRope& op) const {
    return 1.0f / sqrtf(mean_product(x, x, op) + (head < op.query_heads ? op.q_eps : op.k_eps));
  }

  __device__ Halves load_weight(const QkNormRope& op) const {
    return load(head < op.query_heads ? op.q_weight : op.k_weight, 0);
  }

  // Rotates each pair by its angle times `sign`.
  __device__ void rotate(Halves& x, const QkNormRope& op, float sign) const {
    if (op.style == ROTATE_HALF && is_in_front) {
      Halves angles = load(op.angles, op.angles.index(token, 0));
      EACH(i, 8) rotate_pair(x.first[i], x.second[i], angles.first[i], sign * angles.second[i]);
    } else if (op.style == INTERLEAVED) {
      Vec8 cos = op.angles.load(op.angles.index(token, col / 2), first_count / 2);
      Vec8 sin = op.angles.load(op.angles.index(token, half / 2 + col / 2), first_count / 2);
      EACH(i, 4) rotate_pair(x.first[2 * i], x.first[2 * i + 1], cos[i], sign * sin[i]);
    }
  }

  // Multiplies a query by 1 + beta · ln(1 + ⌊position / period⌋).
  __device__ void scale(Halves& x, const QkNormRope& op) const {
    if (!op.scale_positions || head >= op.query_heads || first_count == 0) return;
    float factor = 1.0f + op.scale_beta * log1pf(float(op.scale_positions[token] / op.scale_period));
    EACH(i, 8) {
      x.first[i] *= factor;
      x.second[i] *= factor;
    }
  }

  __device__ static void rotate_pair(float& a, float& b, float cos, float sin) {
    float rotated_a = a * cos - b * sin;
    b = b * cos + a * sin;
    a = rotated_a;
  }
};

// `out` may be `op.qk`.
extern "C" __global__ void qk_norm_rope(Shape shape, QkNormRope op, Tensor out) {
  HeadPart part(shape, op);
  Halves x = part.load(op.qk, part.start_in(op.qk, op));
  if (op.has_norms) {
    Halves w = part.load_weight(op);
    float r = part.inverse_rms(x, op);
    EACH(i, 8) {
      x.first[i] = x.first[i] * r * w.first[i];
      x.second[i] = x.second[i] * r * w.second[i];
    }
  }
  part.rotate(x, op, 1.0f);
  part.scale(x, op);
  part.store(out, part.start_in(out, op), x);
}

// With g = (the transposed rotation of the scaled dy)·w and r = 1/rms: dx = r·g - x · r³ · mean(g·x).
extern "C" __global__ void qk_norm_rope_backward(Shape shape, QkNormRope op, Tensor grad) {
  HeadPart part(shape, op);
  Halves g = part.load(grad, part.start_in(grad, op));
  part.scale(g, op);
  part.rotate(g, op, -1.0f);
  if (op.has_norms) {
    Halves x = part.load(op.qk, part.start_in(op.qk, op));
    Halves w = part.load_weight(op);
    EACH(i, 8) {
      g.first[i] *= w.first[i];
      g.second[i] *= w.second[i];
    }
    float r = part.inverse_rms(x, op);
    float along = r * r * r * part.mean_product(g, x, op);
    EACH(i, 8) {
      g.first[i] = r * g.first[i] - x.first[i] * along;
      g.second[i] = r * g.second[i] - x.second[i] * along;
    }
  }
  part.store(grad, part.start_in(grad, op), g);
}
