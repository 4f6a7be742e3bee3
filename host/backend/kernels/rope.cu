// Rotary position embeddings (RoPE), fused with the RMSNorm of each head of the queries and the keys.
#include "tensor.cuh"

// Writes each token's cosines and then its sines. The shape is [tokens, pairs].
extern "C" __global__ void rope_angles(Shape shape, Tensor out, const u32* positions, Tensor frequencies) {
  Cell c(shape);
  for (int i = 0; i < c.count; i++) {
    float angle = float(positions[c.row]) * frequencies.get(c.col + i);
    out.set(c.at + c.row * shape.cols + i, cosf(angle));
    out.set(c.at + (c.row + 1) * shape.cols + i, sinf(angle));
  }
}

enum RopeStyle : u32 { NO_ROPE, ROTATE_HALF, INTERLEAVED };

// src/cuda/rope.rs declares the same layout.
struct QkNormRope {
  Tensor qk, q_weight, k_weight, angles;
  float q_eps, k_eps;
  u32 heads, query_heads, head_dim, has_norms;
  RopeStyle style;
};

// The values of a head that one thread holds: eight of its first half, and the same eight of its second half.
struct Halves {
  Vec8 first, second;
};

// One thread's place in a head. A launch has the shape [tokens · heads, 8 · lanes], where `lanes` is the power of two
// of neighbouring threads that share a head. Threads with no values still take part in the sums.
struct HeadPart {
  u32 token, head, col, half;
  int lanes, first_count, second_count;

  __device__ HeadPart(Shape shape, const QkNormRope& op) {
    Cell c(shape);
    token = u32(c.row) / op.heads;
    head = u32(c.row) % op.heads;
    col = c.col;
    half = (op.head_dim + 1) / 2;
    lanes = shape.cols / 8;
    first_count = c.count && col < half ? within(col, half) : 0;
    second_count = c.count && half + col < op.head_dim ? within(half + col, op.head_dim) : 0;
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
    return warp_sum(sum, lanes) / float(op.head_dim);
  }

  __device__ float inverse_rms(Halves x, const QkNormRope& op) const {
    return 1.0f / sqrtf(mean_product(x, x, op) + (head < op.query_heads ? op.q_eps : op.k_eps));
  }

  __device__ Halves load_weight(const QkNormRope& op) const {
    return load(head < op.query_heads ? op.q_weight : op.k_weight, 0);
  }

  // Rotates each pair by its angle times `sign`.
  __device__ void rotate(Halves& x, const QkNormRope& op, float sign) const {
    if (op.style == ROTATE_HALF) {
      Halves angles = load(op.angles, op.angles.index(token, 0));
      EACH(i, 8) rotate_pair(x.first[i], x.second[i], angles.first[i], sign * angles.second[i]);
    } else if (op.style == INTERLEAVED) {
      Vec8 cos = op.angles.load(op.angles.index(token, col / 2), first_count / 2);
      Vec8 sin = op.angles.load(op.angles.index(token, half / 2 + col / 2), first_count / 2);
      EACH(i, 4) rotate_pair(x.first[2 * i], x.first[2 * i + 1], cos[i], sign * sin[i]);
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
  part.store(out, part.start_in(out, op), x);
}

// With g = (the inverse rotation of dy)·w and r = 1/rms: dx = r·g - x · r³ · mean(g·x).
extern "C" __global__ void qk_norm_rope_backward(Shape shape, QkNormRope op, Tensor grad) {
  HeadPart part(shape, op);
  Halves g = part.load(grad, part.start_in(grad, op));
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
