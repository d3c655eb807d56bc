/* A delta-rule layer of Qwen3-Next between its two projections, in bf16: the convolution, the rule
 * and the gated norm. A prompt is prefilled, and then one CUDA graph decodes token after token. All
 * outputs are checked against double precision.
 *
 * Its one argument is the degree of tensor parallelism, of which it runs one rank. It exits with 77
 * where there is no GPU. */
#include <math.h>
#include <string.h>

#include "support.h"

enum { PROMPT = 100, TOKENS = PROMPT + 8, SIZE = 128, WIDTH = 4, MOST_HEADS = 32 };
enum {
  MOST_CHANNELS = 2 * MOST_HEADS * SIZE,
  MOST_COLUMNS = MOST_CHANNELS + MOST_HEADS * (SIZE + 2) + 8
};
typedef uint16_t bf16;

/* A token's row of the input projection: q, k and v, the output's gate z, and the raw beta and g.
 */
static int64_t heads, channels, z_at, beta_at, g_at, columns;
static bf16 rows[TOKENS * MOST_COLUMNS], filters[MOST_CHANNELS * WIDTH], norm_weight[SIZE];
static bf16 results[TOKENS * MOST_HEADS * SIZE];
static float a_log[MOST_HEADS], dt_bias[MOST_HEADS];

static double widen(bf16 value) {
  const uint32_t bits = (uint32_t)value << 16;
  float wide = 0;
  memcpy(&wide, &bits, sizeof(wide));
  return wide;
}

static float uniform(float least, float most) {
  return least + (most - least) * (float)rand() / (float)RAND_MAX;
}

static void fill(bf16* values, int64_t count, float least, float most) {
  for (int64_t i = 0; i < count; ++i) {
    const float value = uniform(least, most);
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    values[i] = (bf16)(bits >> 16);
  }
}

/* ---- The layer on the GPU */

typedef struct layer {
  void *rows, *mixed, *out, *window, *state, *filters, *norm_weight, *a_log, *dt_bias;
} layer;

typedef struct calls {
  lathe_causal_conv1d_args conv;
  lathe_gated_delta_args rule;
  lathe_norm_args norm;
} calls;

/* For one sequence, whose states start from zero. */
static calls describe(const layer* on, int64_t tokens) {
  const lathe_tensor given =
      lathe_contiguous(on->rows, LATHE_BF16, 3, (int64_t[]){1, tokens, columns});
  const lathe_tensor mixed =
      lathe_contiguous(on->mixed, LATHE_BF16, 3, (int64_t[]){1, tokens, channels});
  const int64_t keys = heads / 2 * SIZE;
  calls call = {{.struct_size = sizeof(call.conv), .silu = 1},
                {.struct_size = sizeof(call.rule), .gate_form = LATHE_GATES_RAW, .l2norm = 1},
                {.struct_size = sizeof(call.norm), .eps = 1e-6, .gate_mode = LATHE_GATE_SILU}};

  call.conv.x = lathe_columns(given, 0, channels);
  call.conv.out = mixed;
  call.conv.weight = lathe_matrix(on->filters, LATHE_BF16, channels, WIDTH);
  call.conv.final_state =
      lathe_contiguous(on->window, LATHE_BF16, 3, (int64_t[]){1, channels, WIDTH - 1});

  call.rule.q = lathe_split_heads(lathe_columns(mixed, 0, keys), heads / 2);
  call.rule.k = lathe_split_heads(lathe_columns(mixed, keys, keys), heads / 2);
  call.rule.v = lathe_split_heads(lathe_columns(mixed, 2 * keys, heads * SIZE), heads);
  call.rule.beta = lathe_columns(given, beta_at, heads);
  call.rule.g = lathe_columns(given, g_at, heads);
  call.rule.A_log = lathe_vector(on->a_log, LATHE_FP32, heads);
  call.rule.dt_bias = lathe_vector(on->dt_bias, LATHE_FP32, heads);
  call.rule.out = lathe_contiguous(on->out, LATHE_BF16, 4, (int64_t[]){1, tokens, heads, SIZE});
  call.rule.final_state =
      lathe_contiguous(on->state, LATHE_FP32, 4, (int64_t[]){1, heads, SIZE, SIZE});

  call.norm.x = call.norm.out = call.rule.out;
  call.norm.gate = lathe_split_heads(lathe_columns(given, z_at, heads * SIZE), heads);
  call.norm.weight = lathe_vector(on->norm_weight, LATHE_BF16, SIZE);
  return call;
}

/* A step of decoding takes the same views, and is one launch. */
static lathe_gated_delta_layer_args describe_step(const layer* on) {
  const calls apart = describe(on, 1);
  return (lathe_gated_delta_layer_args){.struct_size = sizeof(lathe_gated_delta_layer_args),
                                        .x = apart.conv.x,
                                        .z = apart.norm.gate,
                                        .g = apart.rule.g,
                                        .beta = apart.rule.beta,
                                        .out = apart.norm.out,
                                        .conv_weight = apart.conv.weight,
                                        .A_log = apart.rule.A_log,
                                        .dt_bias = apart.rule.dt_bias,
                                        .norm_weight = apart.norm.weight,
                                        .windows = apart.conv.final_state,
                                        .pool = apart.rule.final_state,
                                        .eps = apart.norm.eps};
}

static void run(lathe_context* context) {
  const size_t row_bytes = columns * sizeof(bf16);
  const size_t out_bytes = heads * SIZE * sizeof(bf16);
  /* Shapes are enough to ask for the workspace. */
  const layer nowhere = {0};
  calls call = describe(&nowhere, PROMPT);
  size_t workspace_bytes = 0;
  check(lathe_gated_delta_prefill_workspace_size(context, &call.rule, PROMPT, NULL,
                                                 &workspace_bytes));

  CUstream stream = open_stream();
  const layer on = {upload(rows, PROMPT * row_bytes),
                    upload(NULL, PROMPT * channels * sizeof(bf16)),
                    upload(NULL, PROMPT * out_bytes),
                    upload(NULL, channels * (WIDTH - 1) * sizeof(bf16)),
                    upload(NULL, heads * SIZE * SIZE * sizeof(float)),
                    upload(filters, sizeof(filters)),
                    upload(norm_weight, sizeof(norm_weight)),
                    upload(a_log, sizeof(a_log)),
                    upload(dt_bias, sizeof(dt_bias))};
  call = describe(&on, PROMPT);
  call.rule.workspace = upload(NULL, workspace_bytes);
  call.rule.workspace_bytes = workspace_bytes;
  check(lathe_causal_conv1d(context, &call.conv, stream));
  check(lathe_gated_delta_prefill(context, &call.rule, stream));
  check(lathe_rms_norm(context, &call.norm, stream));
  CUDA(cuMemcpyDtoH, results, (CUdeviceptr)on.out, PROMPT * out_bytes);

  CUgraph graph = NULL;
  CUgraphExec decode = NULL;
  const lathe_gated_delta_layer_args step = describe_step(&on);
  CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  check(lathe_gated_delta_layer(context, &step, stream));
  CUDA(cuStreamEndCapture, stream, &graph);
  CUDA(cuGraphInstantiateWithFlags, &decode, graph, 0);
  for (int64_t token = PROMPT; token < TOKENS; ++token) {
    CUDA(cuMemcpyHtoD, (CUdeviceptr)on.rows, rows + token * columns, row_bytes);
    CUDA(cuGraphLaunch, decode, stream);
    CUDA(cuMemcpyDtoH, results + token * heads * SIZE, (CUdeviceptr)on.out, out_bytes);
  }
}

/* ---- The same in double precision */

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double dot(const double* a, const double* b) {
  double sum = 0;
  for (int i = 0; i < SIZE; ++i) sum += a[i] * b[i];
  return sum;
}

/* One head's channels, from `first` on. */
static void convolve(int64_t token, int64_t first, double* out) {
  for (int64_t i = 0; i < SIZE; ++i) {
    double sum = 0;
    for (int64_t back = 0; back < WIDTH && back <= token; ++back) {
      sum += widen(rows[(token - back) * columns + first + i]) *
             widen(filters[(first + i) * WIDTH + WIDTH - 1 - back]);
    }
    out[i] = sum * sigmoid(sum);
  }
}

/* Adds the head's squared errors and squared values, for the prompt and for the rest. */
static void compare_head(int64_t head, double errors[2], double sizes[2]) {
  static double state[SIZE][SIZE];
  memset(state, 0, sizeof(state));
  for (int64_t token = 0; token < TOKENS; ++token) {
    const bf16* row = rows + token * columns;
    double q[SIZE];
    double k[SIZE];
    double v[SIZE];
    double out[SIZE];
    convolve(token, head / 2 * SIZE, q);
    convolve(token, (heads / 2 + head / 2) * SIZE, k);
    convolve(token, (heads + head) * SIZE, v);
    const double q_scale = 1 / sqrt((dot(q, q) + 1e-6) * SIZE);
    const double k_scale = 1 / sqrt(dot(k, k) + 1e-6);
    const double alpha =
        exp(-exp((double)a_log[head]) * log1p(exp(widen(row[g_at + head]) + dt_bias[head])));
    const double beta = sigmoid(widen(row[beta_at + head]));
    for (int i = 0; i < SIZE; ++i) {
      const double written = beta * (v[i] - alpha * k_scale * dot(state[i], k));
      for (int j = 0; j < SIZE; ++j) state[i][j] = alpha * state[i][j] + written * k_scale * k[j];
      out[i] = q_scale * dot(state[i], q);
    }
    const double unit = 1 / sqrt(dot(out, out) / SIZE + 1e-6);
    for (int i = 0; i < SIZE; ++i) {
      const double z = widen(row[z_at + head * SIZE + i]);
      const double exact = out[i] * unit * widen(norm_weight[i]) * z * sigmoid(z);
      const double error = widen(results[(token * heads + head) * SIZE + i]) - exact;
      errors[token >= PROMPT] += error * error;
      sizes[token >= PROMPT] += exact * exact;
    }
  }
}

int main(int argc, char** argv) {
  const long ranks = argc > 1 ? strtol(argv[1], NULL, 10) : 1;
  if (ranks < 1 || MOST_HEADS / 2 % ranks != 0) {
    fprintf(stderr, "usage: %s [1, 2, 4, 8 or 16]\n", argv[0]);
    return 2;
  }
  heads = MOST_HEADS / ranks;
  z_at = channels = 2 * heads * SIZE;
  beta_at = z_at + heads * SIZE;
  g_at = beta_at + heads;
  columns = (g_at + heads + 7) / 8 * 8; /* so that rows begin at multiples of 16 bytes */
  fill(rows, TOKENS * columns, -2, 2);
  fill(filters, channels * WIDTH, -1, 1);
  fill(norm_weight, SIZE, 0.5F, 1.5F);
  for (int head = 0; head < heads; ++head) {
    a_log[head] = uniform(-6, -1);
    dt_bias[head] = uniform(-1, 1);
  }

  lathe_context* context = NULL;
  check(lathe_context_create(NULL, &context));
  lathe_use_device(0);
  run(context);
  print_counters(context);
  lathe_context_destroy(context);

  double errors[2] = {0};
  double sizes[2] = {0};
  for (int head = 0; head < heads; ++head) compare_head(head, errors, sizes);
  const double prefill = sqrt(errors[0] / sizes[0]);
  const double decode = sqrt(errors[1] / sizes[1]);
  printf("relative error against double precision: prefill %.4f, decode %.4f\n", prefill, decode);
  /* Each of the three ops rounds to bf16. */
  return prefill < 0.006 && decode < 0.006 ? EXIT_SUCCESS : EXIT_FAILURE;
}
