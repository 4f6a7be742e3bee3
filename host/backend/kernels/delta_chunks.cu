// The kernels of the gated delta rule that work on all the chunks of a span at once, between cuBLAS's GEMMs.
// src/delta.rs has the formulas. Unless a kernel says otherwise, its blocks go across the chunks, and down the heads.
#include "delta_span.cuh"

// Fills `gates` and `qk`, and writes β ∘ V to `updates` and entering ∘ Q to the front of `d_qk`. It also writes dO to
// `d_read`, unless the `data` of `d_out` is null.
extern "C" __global__ void __launch_bounds__(THREADS) delta_load(Span span, Tensor d_out) {
  const DeltaRule& rule = span.rule;
  u32 head = blockIdx.y, first_token = blockIdx.x * CHUNK, len = span.chunk_len(blockIdx.x);
  u64 item = span.own_item();
  Gate* gates = reinterpret_cast<Gate*>(shared_memory());
  if (u32 t = threadIdx.x; t < CHUNK) {
    u32 token = first_token + t;
    gates[t].decay = t >= len ? 1.0f : span.positions[token] == 0 ? 0.0f : rule.decay(token, head);
    gates[t].beta = t >= len ? 0.0f : sigmoid(rule.b(token, head));
  }
  __syncthreads();
  if (u32 t = threadIdx.x; t < CHUNK) {
    float entering = 1.0f, leaving = 1.0f;
    for (u32 s = 0; s <= t; s++) entering *= gates[s].decay;
    for (u32 s = t + 1; s < CHUNK; s++) leaving *= gates[s].decay;
    gates[t].entering = entering;
    gates[t].leaving = leaving;
    span.gates[item * CHUNK + t] = Gate{gates[t].decay, gates[t].beta, entering, leaving};
  }
  __syncthreads();

  u32 key_head = head / rule.heads_per_key();
  for (u32 t = threadIdx.x / 32; t < CHUNK; t += WARPS) {
    // A token of the padding loads nothing, and so is zeros.
    u32 token = first_token + t, key_dim = t < len ? rule.key_dim : 0, value_dim = t < len ? rule.value_dim : 0;
    HeadVector q(rule.qkv, rule.qkv.index(token, rule.query_col(key_head)), key_dim);
    HeadVector k(rule.qkv, rule.qkv.index(token, rule.key_col(key_head)), key_dim);
    HeadVector v(rule.qkv, rule.qkv.index(token, rule.value_col(head)), value_dim);
    if (t < len) {
      q = q.times(rule.query_length() * q.inverse_norm());
      k = k.times(k.inverse_norm());
    }
    q.store(upper_row(span.qk, item, t, rule.key_dim), rule.key_dim);
    k.store(lower_row(span.qk, item, t, rule.key_dim), rule.key_dim);
    q.times(gates[t].entering).store(token_row(span.d_qk, item, t, rule.key_dim), rule.key_dim);
    v.times(gates[t].beta).store(token_row(span.updates, item, t, rule.value_dim), rule.value_dim);
    if (d_out.data) {
      HeadVector d_o(d_out, d_out.index(token, head * rule.value_dim), value_dim);
      d_o.store(upper_row(span.d_read, item, t, rule.value_dim), rule.value_dim);
    }
  }
}

struct SolveTiles {
  float key_scores[CHUNK][CHUNK];
  // T without its decays.
  float inverse[CHUNK][CHUNK];
};

// Writes P and T to `mixing`. A thread takes one column, and finds that of T by forward substitution.
extern "C" __global__ void __launch_bounds__(CHUNK) delta_solve(Span span) {
  SolveTiles& tiles = *reinterpret_cast<SolveTiles*>(shared_memory());
  u32 s = threadIdx.x, len = span.chunk_len(blockIdx.x);
  u64 item = span.own_item();
  for (u32 t = 0; t < len; t++) tiles.key_scores[t][s] = lower_row(span.scores, item, t, CHUNK)[s];
  __syncthreads();

  float decay = 0.0f;
  for (u32 t = 0; t < CHUNK; t++) {
    Gate gate = span.gates[item * CHUNK + t];
    float sum = 0.0f;
    if (t < len) {
      for (u32 between = s / 32 * 32; between < t; between++) {
        sum += tiles.key_scores[t][between] * tiles.inverse[between][s];
      }
    }
    float inverse = s == t ? 1.0f : -gate.beta * sum;
    tiles.inverse[t][s] = inverse;
    decay = s == t ? 1.0f : decay * gate.decay;
    upper_row(span.mixing, item, t, CHUNK)[s] = decay * upper_row(span.scores, item, t, CHUNK)[s];
    lower_row(span.mixing, item, t, CHUNK)[s] = decay * inverse;
  }
}

// Copies O from `temporary` to its place in `out`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_store(Span span, Tensor out) {
  u32 dim = span.rule.value_dim;
  for (u32 t = threadIdx.x / 32; t < span.chunk_len(blockIdx.x); t += WARPS) {
    HeadVector o(token_row(span.temporary, span.own_item(), t, dim), dim);
    o.store(out, out.index(blockIdx.x * CHUNK + t, blockIdx.y * dim), dim);
  }
}

struct FlowTiles {
  // `block_sum` uses the start of shared memory.
  float of_warp[WARPS];
  // The flow from S to each token, and from each token to S'.
  float received[CHUNK], sent[CHUNK];
  // The flow from token s to all that ends at or after token t, at [t][s]. The extra column avoids bank conflicts.
  float crossing[CHUNK][CHUNK + 1];
};

// Writes dv, db and da. It expects `d_read`·Uᵀ in `mixing`, which it turns into G and H, `d_read`·Sᵀ in `d_qk`, which
// it turns into the share of dQ and dK that comes from the states, and U·dS'ᵀ in `temporary`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_gates_backward(Span span, Tensor d_qkv, Tensor d_gates) {
  FlowTiles& tiles = *reinterpret_cast<FlowTiles*>(shared_memory());
  const DeltaRule& rule = span.rule;
  u32 head = blockIdx.y, first_token = blockIdx.x * CHUNK, len = span.chunk_len(blockIdx.x);
  u32 key_dim = rule.key_dim, value_dim = rule.value_dim, state_len = key_dim * value_dim;
  u64 item = span.own_item();
  const Gate* gates = span.gates + item * CHUNK;

  float through = 0.0f;
  for (u32 at = threadIdx.x; at < state_len; at += THREADS) {
    through += span.states[item * state_len + at] * span.d_states[item * state_len + at];
  }
  through = block_sum(through) * gates[CHUNK - 1].entering;

  for (u32 t = threadIdx.x / 32; t < len; t += WARPS) {
    u32 token = first_token + t;
    Gate gate = gates[t];
    float* dq_row = upper_row(span.d_qk, item, t, key_dim);
    float* dk_row = lower_row(span.d_qk, item, t, key_dim);
    HeadVector dq = HeadVector(dq_row, key_dim).times(gate.entering);
    HeadVector dk_read = HeadVector(dk_row, key_dim).times(-gate.beta * gate.entering);
    HeadVector dk_written = HeadVector(token_row(span.temporary, item, t, key_dim), key_dim).times(gate.leaving);
    dq.store(dq_row, key_dim);
    dk_read.plus(dk_written).store(dk_row, key_dim);

    HeadVector q(upper_row(span.qk, item, t, key_dim), key_dim), k(lower_row(span.qk, item, t, key_dim), key_dim);
    HeadVector d_right_side(lower_row(span.d_read, item, t, value_dim), value_dim);
    HeadVector update(token_row(span.updates, item, t, value_dim), value_dim);
    d_right_side.times(gate.beta).store(d_qkv, d_qkv.index(token, rule.value_col(head)), value_dim);
    float received = dq.dot(q) + dk_read.dot(k), sent = dk_written.dot(k), along_update = d_right_side.dot(update);
    if (threadIdx.x % 32 == 0) {
      tiles.received[t] = received;
      tiles.sent[t] = sent;
      d_gates.set(d_gates.index(token, head), sigmoid(-rule.b(token, head)) * along_update);
    }
  }
  __syncthreads();

  // The padding's rows and columns of `mixing` are zero already.
  if (u32 s = threadIdx.x; s < len) {
    float decay = 0.0f;
    for (u32 t = 0; t < len; t++) {
      float* g = upper_row(span.mixing, item, t, CHUNK) + s;
      float* h = lower_row(span.mixing, item, t, CHUNK) + s;
      decay = s == t ? 1.0f : decay * gates[t].decay;
      float own_g = decay * *g, own_h = s == t ? 0.0f : -gates[t].beta * decay * *h;
      tiles.crossing[t][s] =
          own_g * upper_row(span.scores, item, t, CHUNK)[s] + own_h * lower_row(span.scores, item, t, CHUNK)[s];
      *g = own_g;
      *h = own_h;
    }
    float later = tiles.sent[s];
    for (u32 t = len - 1; t > s; t--) {
      later += tiles.crossing[t][s];
      tiles.crossing[t][s] = later;
    }
  }
  __syncthreads();

  if (u32 t = threadIdx.x; t < len) {
    float d_log_decay = through;
    for (u32 other = 0; other < len; other++) {
      d_log_decay += other < t ? tiles.crossing[t][other] : tiles.received[other];
    }
    u32 token = first_token + t;
    d_gates.set(d_gates.index(token, rule.value_heads + head), d_log_decay * rule.log_decay_slope(token, head));
  }
}

// Sums dQ and dK over each key head's value heads, and takes them back through the L2 norms. The blocks go across the
// tokens, and down the key heads. One warp takes q, and another k.
extern "C" __global__ void delta_norms_backward(Span span, Tensor d_qkv) {
  const DeltaRule& rule = span.rule;
  u32 token = blockIdx.x, key_head = blockIdx.y, dim = rule.key_dim;
  bool is_query = threadIdx.x < 32;
  u32 col = is_query ? rule.query_col(key_head) : rule.key_col(key_head);
  u32 row = token % CHUNK + (is_query ? 0 : CHUNK);
  u64 first_item = span.item(token / CHUNK, key_head * rule.heads_per_key());

  HeadVector grad(upper_row(span.d_qk, first_item, row, dim), dim);
  for (u32 member = 1; member < rule.heads_per_key(); member++) {
    grad = grad.plus(HeadVector(upper_row(span.d_qk, first_item + member, row, dim), dim));
  }
  HeadVector x(rule.qkv, rule.qkv.index(token, col), dim);
  float inverse_norm = x.inverse_norm();
  HeadVector unit = x.times(inverse_norm);
  // A change along the vector itself is normalized away.
  HeadVector across = grad.plus(unit.times(-grad.dot(unit)));
  across.times(inverse_norm * (is_query ? rule.query_length() : 1.0f)).store(d_qkv, d_qkv.index(token, col), dim);
}
