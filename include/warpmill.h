/* Warpmill: tensor-core matrix kernels for mixture-of-experts models. This header is the whole public API.
 *
 * Rules for every call:
 *  - It is thread-safe. It never prints, exits or aborts: it returns a status, and wm_last_error() explains a failure.
 *  - A refused call has written nothing.
 *  - All tensors of a call are on one device. With CPU tensors the work is done on return and `stream` is ignored.
 *    With CUDA tensors one kernel is queued on `stream` (a CUstream or cudaStream_t), or more if the call uses a
 *    workspace. The call does not synchronise or allocate device memory, and can be captured in a CUDA graph.
 *  - A workspace is device memory on 16 bytes. It need not be cleared, and holds nothing from one call to the next.
 *    Calls on one stream may share it. The CPU needs none.
 *  - Outputs may not overlap themselves or any other tensor, unless the call says otherwise.
 *  - The same call on the same kind of device, with the same tuning file, gives the same bits. Where there is no
 *    compiler, the bundles must be the same too.
 *
 * Structs that start with struct_size grow at their end, and zero in a new field keeps the earlier behaviour.
 * Start them with WM_INIT:  wm_options options = WM_INIT(wm_options);
 */
#ifndef WARPMILL_H
#define WARPMILL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WM_VERSION_MAJOR 0
#define WM_VERSION_MINOR 2
#define WM_VERSION_PATCH 0

#ifndef WM_API
#define WM_API __attribute__((visibility("default")))
#endif
#define WM_INIT(type) {.struct_size = sizeof(type)}

/* ---- Status ---- */

typedef int32_t wm_status;
enum {
    WM_OK = 0,
    WM_INVALID_ARGUMENT = 1, /* the call is wrong */
    WM_UNSUPPORTED = 2,      /* the call makes sense, but this version or this device cannot run it */
    WM_NO_DEVICE = 3,        /* no CUDA driver, or no such device */
    WM_OUT_OF_MEMORY = 4,    /* host memory */
    WM_COMPILE_FAILED = 5,   /* the kernel is in no bundle, and NVRTC is missing or refused it */
    WM_DRIVER_ERROR = 6,
    WM_IO_ERROR = 7,
    WM_CANCELLED = 8, /* by the caller's progress function */
};

/* Why this thread's last failed call failed. Valid until the thread's next call. */
WM_API const char *wm_last_error(void);

/* Takes the oldest report of a fault that some call of this process worked round, such as a damaged file in a bundle.
 * Returns 0 if there is none, which costs one load from memory. The first 16 are kept until they are taken. */
WM_API int32_t wm_take_warning(char *text, size_t capacity);

/* The library's version: major * 10000 + minor * 100 + patch. */
WM_API uint32_t wm_version(void);

/* ---- Tensors ---- */

enum {
    WM_NONE = 0, /* an optional tensor that is left out */
    WM_E4M3 = 1, /* OCP FP8: no infinities, largest value 448 */
    WM_E5M2 = 2,
    WM_BF16 = 3,
    WM_FP16 = 4,
    WM_FP32 = 5,
    WM_INT32 = 6,
    WM_INT64 = 7,
    WM_FP64 = 8,
    WM_INT8 = 9,
    WM_UINT8 = 11, /* as scales, UE8M0: each byte e stands for 2^(e - 127), and 255 for NaN */
};

enum { WM_CPU = 0, WM_CUDA = 1 };
enum { WM_MAX_RANK = 4 };

/* A view of the caller's memory. This struct never changes.
 * `data` is aligned to one element and may be NULL only if the view is empty. Strides count elements and are not
 * negative. An input may have strides of zero. No dimension may pass 2^31 - 2^16. */
typedef struct {
    void *data;
    int32_t type;         /* WM_E4M3, ... */
    int32_t device;       /* WM_CPU or WM_CUDA */
    int32_t device_index; /* the CUDA ordinal */
    int32_t rank;
    int64_t shape[WM_MAX_RANK];
    int64_t strides[WM_MAX_RANK];
} wm_tensor;

/* ---- Options ---- */

enum {
    /* Launch without programmatic dependent launch. With it, a kernel sets itself up while its predecessor in the
     * stream ends, and waits for that one before it reads or writes any tensor. An sm_budget that leaves SMs free
     * implies this flag. In a graph, so does a predecessor that is neither Warpmill's nor launched that way itself. */
    WM_NO_PDL = 1 << 0,
    /* The caller's word that no work still queued on the stream writes `b`, so it may be loaded before that wait. */
    WM_CONSTANT_WEIGHTS = 1 << 1,
    /* A row's bits do not depend on M, its position, the other rows, the layout or the SM budget. */
    WM_BATCH_INVARIANT = 1 << 2,
    /* The caller's word that FP32 block scales are powers of two, which SM100's own kernels need. Those turn any other
     * scale into NaN, and report it as WM_BAD_SCALE. They take a scale of zero as 2^-127. */
    WM_SCALES_ARE_POWERS_OF_TWO = 1 << 3,
    /* Rows of the result that are not valid get zeros, from the same kernel. Otherwise they are not written. */
    WM_ZERO_PADDING = 1 << 4,
    /* The same for a call with a start_alignment, but rows past the last group's aligned end are not written. */
    WM_ZERO_GAPS = 1 << 5,
};

typedef struct wm_kernel_set wm_kernel_set;

/* Wherever options are taken, NULL means all zero. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;
    int64_t sm_budget;     /* the most SMs (threads, on the CPU) to use; 0 for all */
    const char *plan;      /* NULL, or the name of a GPU plan to run in place of the planner's choice */
    wm_kernel_set *gather; /* NULL, or for a `_compile` call: only add its kernels to this, for wm_prepare */
} wm_options;

/* ---- Layouts ---- */

/* Which weights each row of `a` meets. G is the number of groups (experts). b is shown as wm_fp8_gemm takes it, which
 * has the first four layouts. wm_gemm has them all, and takes b with its last two dimensions swapped. */
enum {
    /* a [M, K], b [N, K], d [M, N]. No index. */
    WM_DENSE = 0,
    /* a [M, K], b [G, N, K], d [M, N]. index [M] holds each row's group, or -1 for padding.
     * Any order of ids is right. Full speed needs each stretch of one id to start on a multiple of 128 rows. */
    WM_CONTIGUOUS = 1,
    /* a [M, K], b [G, N, K], d [M, N]. index [G + 1] ascends: group g owns rows index[g] to index[g + 1] - 1. */
    WM_OFFSETS = 2,
    /* a [G, M, K], b [G, N, K], d [G, M, N]. index [G]: the first index[g] rows of group g are valid. */
    WM_MASKED = 3,
    /* As WM_OFFSETS, but index [G] holds each group's rows, and the groups follow each other from row 0. */
    WM_LENGTHS = 4,
    /* a [M, K], b [N, K], d [G, M, N]. index [G + 1] ascends: d[g] sums over k from index[g] to index[g + 1] - 1.
     * This is the gradient of each expert's weights. A group with no k has a sum of exactly zero. */
    WM_K_OFFSETS = 5,
    /* The same, but index [G] holds each group's share of K. */
    WM_K_LENGTHS = 6,
    /* The same again, but the memory of a and of b holds one matrix after another: [M, index[g]] and [N, index[g]],
     * each row-major with no gaps. Describe them as one such matrix with all of K. */
    WM_K_PACKED = 7,
};

/* Bits that a call ORs into its status word. With or without that word, what depends on the fault becomes NaN, or
 * 0x7FFF7FFF in WM_INT32:
 *  - for an id, its row; for a weight index, its segment; for a count, all M rows of its group;
 *  - for an offset or a length, its group and every later row or group of the result. Where offsets fall, either of the
 *    two may be wrong, so that begins with the group before;
 *  - for an entry of a table, its d, if that much is rightly described. */
enum {
    WM_BAD_ID = 1 << 0,      /* an id or weight index below -1, or G or more */
    WM_BAD_OFFSET = 1 << 1,  /* an offset outside 0..M (or K), below the one before it, or within a block of scales */
    WM_BAD_COUNT = 1 << 2,   /* the same of a count or length */
    WM_BAD_SCALE = 1 << 3,   /* a scale that UE8M0 cannot hold */
    WM_BAD_PROBLEM = 1 << 4, /* an entry of a table that breaks a rule of wm_gemm_problem */
};

/* ---- FP8 block-scaled GEMM ---- */

/* d[m, n] = c[m, n] + bias[n] + sum over blocks j along K of
 *               a_scale[m, j] * b_scale[n / b_scale_rows, j] * (sum over k in block j of a[m, k] * b[n, k])
 *
 * Blocks are added in FP32, and the result is rounded once to d's type. Any M, N and K work, zero included.
 * Only the valid rows of d are written, but for WM_ZERO_PADDING and a bad index. Other rows of a and a_scale may hold
 * anything.
 *
 * The shape of b_scale gives its block. It is the first that fits of 128 x 128, 1 x 128, the whole matrix and a whole
 * row; and for WM_E4M3, of 64 x 64, 1 x 64, 32 x 32 and 1 x 32. A row's scale multiplies the finished sum. a has a
 * scale for each row of a block as deep as b's, or 128 deep if b's is whole; or one for each row, or for the whole
 * matrix.
 *
 * Scales are WM_FP32, WM_BF16 or WM_FP16. In blocks they may also be WM_UINT8, or WM_INT32 with four such bytes in each
 * word, the lowest first.
 *
 * Any strides are right. Full speed needs a and b to have stride 1 along K, and addresses and other strides that
 * are positive multiples of 16 bytes; or else a workspace, for copies as in wm_gemm_args. */
typedef struct {
    uint32_t struct_size;
    int32_t layout; /* WM_DENSE, ... */
    /* WM_E4M3 or WM_E5M2. Or any of d's types with no a_scale: it is quantised as by wm_quantize, to E4M3 in blocks of
     * a row. Up to 16 rows of BF16, the GEMM's own kernel does that. The rest are far faster with a workspace. */
    wm_tensor a;
    wm_tensor a_scale; /* a's shape but for the last dimension */
    wm_tensor b;       /* WM_E4M3 or WM_E5M2 */
    wm_tensor b_scale; /* [(G,) ceil(N / b_scale_rows), ...] */
    wm_tensor d;       /* WM_BF16, WM_FP16 or WM_FP32 */
    wm_tensor c;       /* optional; d's shape, any of d's types; may be the same view as d */
    wm_tensor bias;    /* optional; [(G,) N], any of d's types */
    wm_tensor index;   /* WM_INT32 or WM_INT64; see the layouts */
    /* Optional; one WM_INT32, which the caller has cleared. Without it, a bad value in `index` is refused on the
     * CPU, and shows on a GPU only as NaN. */
    wm_tensor status;
    int64_t b_scale_rows; /* rows of b that share a scale; 0 takes it from b_scale's shape */
    int64_t expected_m;   /* typical valid rows of a group; affects speed only; 0 if unknown */
    /* For WM_OFFSETS. If it is not 0, index [G] has only the groups' ends. The first starts at 0, and each other one at
     * the next multiple of this. It may be up to 65536. */
    int64_t start_alignment;
    void *workspace; /* optional. Unless it has 0 bytes, it must be large enough to quantise a. */
    int64_t workspace_bytes;
    int64_t b_scale_depth;  /* as b_scale_rows, along K */
    wm_tensor static_scale; /* optional; one WM_FP32, positive: the scale that all of a is quantised with, saturating */
} wm_fp8_gemm_args;

WM_API wm_status wm_fp8_gemm(const wm_fp8_gemm_args *args, const wm_options *options, void *stream);

/* The workspace that the call uses if it is given one: a little over a byte for each element of an a that it
 * quantises, and any copies. */
WM_API wm_status wm_fp8_gemm_workspace(const wm_fp8_gemm_args *args, const wm_options *options, int64_t *bytes);

/* ---- GEMM in every other type ---- */

/* Each keeps a NaN. GELU is the exact one, by erf. */
enum {
    WM_IDENTITY = 0,
    WM_RELU = 1,
    WM_LEAKY_RELU = 2,
    WM_GELU = 3,
    WM_SILU = 4,
    WM_SIGMOID = 5,
    WM_TANH = 6,
    WM_HARDSWISH = 7,
    /* These two are only for wm_moe. */
    WM_GELU_TANH = 8, /* the approximation by tanh */
    WM_RELU2 = 9,     /* the square of ReLU */
};

/* How a dense problem is shared among the SMs. Each gives repeatable bits, and no block waits for another to start. */
enum {
    WM_ANY_SCHEDULE = 0,  /* the planner's choice */
    WM_DATA_PARALLEL = 1, /* each tile of d has one block */
    WM_SPLIT_K = 2,       /* tiles are cut into equal parts of K, as far as there are idle SMs to take them */
    WM_STREAM_K = 3,      /* the last wave's work is divided evenly among all the SMs, whatever tiles that cuts */
};

enum {
    /* Round FP32 operands to the nearest TF32, so that tensor cores can multiply them. Without it they are exact. */
    WM_TF32 = 1 << 0,
    /* For a table of problems, say how most of them lie. These affect speed only. */
    WM_A_IS_COLUMN_MAJOR = 1 << 1,
    WM_B_IS_COLUMN_MAJOR = 1 << 2,
};

/* d = activation(alpha * (a @ b) + bias + beta * c)
 *
 *   a and b                        sums    d, c and bias
 *   BF16, FP16 or FP32, the same   FP32    BF16, FP16 or FP32, in any mix
 *   E4M3 or E5M2, in any mix       FP32    likewise
 *   FP64                           FP64    FP64
 *   INT8                           exact   INT32; the result is rounded to nearest even, and saturates
 *   INT8 with scales               exact   BF16, FP16 or FP32, in any mix
 *
 * Any M, N and K work, zero included, and so do any strides. Full speed needs each matrix to have one stride of 1, and
 * its address and other strides in multiples of 16 bytes; for FP8 and TF32 that stride must be along K. Other
 * matrices are copied to the workspace where that is faster, if it has room.
 * The same rows of d are written as by wm_fp8_gemm, and rows of a that are not valid may hold anything.
 *
 * With WM_DENSE, a or b may start with a batch dimension G, and d then does. An input that lacks it, or has 1 there,
 * serves the whole batch. */
typedef struct {
    uint32_t struct_size;
    int32_t layout; /* WM_DENSE, ... */
    wm_tensor a;    /* [(G,) M, K] */
    wm_tensor b;    /* [(G,) K, N] */
    wm_tensor d;    /* [(G,) M, N] */
    wm_tensor c;    /* optional; broadcasts to d's shape; may be the same view as d; not read if beta is 0 */
    wm_tensor bias; /* optional; [(G,) N] */
    /* Optional, for FP8; FP32, BF16 or FP16; both or neither. Either one value each, or block scales as in wm_fp8_gemm:
     * a_scale [(G,) M, ceil(K / 128)] and b_scale [(G,) ceil(K / 128), N or ceil(N / 128)]. With block scales, groups
     * of K must start on multiples of 128, and end on one or with K.
     * Or for INT8, but not in groups of K: a_scale [(G,) M, 1] of FP32 and b_scale [(G,) 1, N], or one value for
     * either. */
    wm_tensor a_scale, b_scale;
    wm_tensor index; /* WM_INT32 or WM_INT64; see the layouts */
    /* Optional, for WM_OFFSETS and WM_LENGTHS; WM_INT32 or WM_INT64. Which matrix of b, and row of bias, each segment
     * takes, or -1 to skip it. There may then be any number of segments.
     * For groups of K, it says which matrix of d each is added to, in order. That needs a workspace for every group's
     * sums, and is not offered for INT8. A bad one spoils, in every matrix, each result that its group would change. */
    wm_tensor weight_index;
    wm_tensor status;           /* optional, as in wm_fp8_gemm_args */
    const double *alpha, *beta; /* in host memory; NULL stands for 1, but for a beta of 0 if there is no c */
    double slope;               /* of WM_LEAKY_RELU, below zero */
    int32_t activation;         /* WM_IDENTITY, ... */
    int32_t schedule;           /* WM_ANY_SCHEDULE, ...; the CPU ignores it */
    int64_t expected_m;         /* as in wm_fp8_gemm_args */
    /* Optional. With 0 bytes, the planner keeps to plans that need none. Else it must be large enough for the plan;
     * copies are left out if they do not fit as well. */
    void *workspace;
    int64_t workspace_bytes;
    uint64_t flags;          /* WM_TF32 */
    int64_t start_alignment; /* as in wm_fp8_gemm_args, for WM_OFFSETS and WM_K_OFFSETS */
} wm_gemm_args;

WM_API wm_status wm_gemm(const wm_gemm_args *args, const wm_options *options, void *stream);

/* The workspace that the call uses if it is given one. That is often 0, and for a dense call never above 64 MiB on an
 * H100, apart from copies. It looks at the arguments as wm_gemm_plans does, and compiles nothing. */
WM_API wm_status wm_gemm_workspace(const wm_gemm_args *args, const wm_options *options, int64_t *bytes);

/* ---- The backward pass of a GEMM ----
 *
 * Let g be the gradient of d. If there is an activation, make the same call without it to get x, and replace g by what
 * wm_activation_backward gives. Then with the same alpha, index, weight_index and start_alignment, the gradient of
 *  - a is wm_gemm of g and transpose(b), in the same layout, with WM_ZERO_PADDING;
 *  - b is wm_gemm of transpose(a) and g: WM_DENSE, or WM_K_OFFSETS for WM_OFFSETS and WM_K_LENGTHS for WM_LENGTHS.
 *    To add it into an FP32 buffer, give that as c and d. For ids or counts, first bring each group's rows together;
 *  - bias is the same with a row of ones for transpose(a), and no alpha;
 *  - c is beta * g.
 * wm_grouped_gemm makes its own gradients in the same way. For wm_linear and wm_fp8_gemm, b is transposed already, and
 * wm_dequantize decodes it if it has scales or is packed. */

/* grad_x = grad_y * the activation's derivative at x. ReLU's is 0 at 0, and the leaky one's `slope`. */
typedef struct {
    uint32_t struct_size;
    int32_t activation; /* WM_IDENTITY to WM_HARDSWISH */
    wm_tensor x;        /* [(G,) M, N]. All three are BF16, FP16 or FP32 in any mix, or all are FP64. */
    wm_tensor grad_y;   /* x's shape */
    wm_tensor grad_x;   /* x's shape; may be the same view as grad_y */
    double slope;
} wm_activation_backward_args;

WM_API wm_status wm_activation_backward(const wm_activation_backward_args *args, const wm_options *options,
                                        void *stream);

/* ---- 4-bit weights ---- */

/* E2M1 is a sign, in bit 3, and an index into 0, 0.5, 1, 1.5, 2, 3, 4 and 6. */
enum {
    WM_MXFP4 = 1, /* E2M1 * scale, with a WM_UINT8 scale for each 32 of K */
    WM_NVFP4 = 2, /* E2M1 * scale * global_scale, with a WM_E4M3 scale for each 16 */
    WM_INT4 = 3,  /* (code - zero) * scale, with BF16, FP16 or FP32 scales; rounded to the type of the activations */
};

enum { WM_UNPACK = 1 << 0 };

/* Copies weights [(G,) N, K] as a checkpoint has them into `packed`, which wm_linear and wm_moe take. Nothing is lost:
 * with WM_UNPACK it reads `packed`, and writes the four others as they were. N and K are below 2^24.
 *
 * Packed weights may be copied to any device, and one matrix is a row of `packed`. They are for this version of the
 * library alone, so store the checkpoint's. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;
    wm_tensor codes;        /* [(G,) N, K / 2], WM_UINT8, with the earlier code in the low four bits */
    wm_tensor scales;       /* [(G,) N, ceil(K / group)] */
    wm_tensor zeros;        /* optional, for WM_INT4: WM_UINT8 in the shape of scales. Without it, each is 8. */
    wm_tensor global_scale; /* optional, for WM_NVFP4: [(G,) N], WM_FP32. Without it, each is 1. */
    wm_tensor packed;       /* [(G,) bytes], WM_UINT8, with stride 1 and each matrix on 16 bytes */
    int64_t format;         /* WM_MXFP4, ... */
    /* For WM_INT4, a multiple of 32, or K. Zero takes it from the scales' shape, where that leaves no doubt. */
    int64_t group;
    int64_t packing; /* as wm_pack_layout gives it */
    /* For WM_MXFP4, WM_IN_FP8 arranges the codes for layers of that precision. Either way they serve both. */
    int64_t precision;
} wm_pack_args;

/* The bytes of one packed matrix, and the number that says how it is packed. Pass that on wherever `packed` goes. It
 * reads no data, and neither `packed` nor `packing`. */
WM_API wm_status wm_pack_layout(const wm_pack_args *args, int64_t *bytes, int64_t *packing);

WM_API wm_status wm_pack(const wm_pack_args *args, const wm_options *options, void *stream);

/* ---- A linear layer ---- */

/* The `precision` of a layer. Zero multiplies in the type that the weights and the activations give. */
enum {
    /* It may multiply in FP8 although they are wider. wm_moe then quantises BF16 weights. MXFP4 keeps its values, and
     * each row of activations is quantised to E4M3 with one scale, which needs a workspace. Other weights are refused,
     * unless they are in FP8 already. */
    WM_IN_FP8 = 1,
};

/* d = a @ transpose(b) + bias, for weights in any format. With FP8 it is wm_fp8_gemm. With packed weights, a is BF16 or
 * FP16. INT8 has b_scale [N, 1] or [1, 1]. Then a is INT8 with such scales in FP32; or it is wide, and each row is
 * quantised into the workspace, which it needs, as by wm_quantize or with static_scale.
 * Otherwise it is wm_gemm, and a and b are both BF16, FP16 or FP32. With M and N of 512 or more, MXFP8 beside a
 * in BF16 is decoded into the workspace, and a is not quantised, unless a flag, a scale or the precision asks for that.
 */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;         /* zero */
    wm_tensor a, a_scale;   /* [M, K] */
    wm_tensor b, b_scale;   /* [N, K] */
    wm_tensor bias;         /* optional; [N] */
    wm_tensor d;            /* [M, N] */
    wm_tensor static_scale; /* optional, as in wm_fp8_gemm_args */
    void *workspace;        /* optional, as for those two calls */
    int64_t workspace_bytes;
    int64_t b_packing; /* If it is not 0, b is from wm_pack, and has no b_scale. */
    int64_t precision; /* 0 or WM_IN_FP8 */
} wm_linear_args;

WM_API wm_status wm_linear(const wm_linear_args *args, const wm_options *options, void *stream);
WM_API wm_status wm_linear_workspace(const wm_linear_args *args, const wm_options *options, int64_t *bytes);

/* ---- Grouped GEMM: problems of any sizes in one launch ---- */

/* Sizes are from 0 to 2^31 - 2^16, and m * n is at most 2^36. Strides count elements and are not negative. Each matrix
 * that is not empty has an address aligned to one element; c is ignored if beta is 0. */
typedef struct {
    int64_t m, n, k;
    struct {
        void *data;
        int64_t row_stride, col_stride;
    } a, b, c, d; /* [m, k], [k, n], [m, n] and [m, n] */
} wm_gemm_problem;

enum { WM_LISTED_PROBLEM_BYTES = 512 };

/* wm_gemm's formula and types, with no bias or scales, for each problem. They are given as a table or as lists. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags; /* WM_TF32, WM_A_IS_COLUMN_MAJOR, WM_B_IS_COLUMN_MAJOR */
    /* A wm_gemm_problem in each row of a WM_INT64 [G, 15], on the matrices' device. The kernel reads it, so an earlier
     * kernel may write it. Overlap, and the extent of the memory, are not checked. */
    wm_tensor table;
    int32_t a_type, b_type, c_type, d_type;
    int64_t expected_m, expected_n, expected_k; /* typical sizes; they affect speed only; 0 if unknown */
    /* Or, with the table left out, host arrays of `count` matrices each, which are fully checked; c may be NULL. On a
     * GPU the table is made in the workspace, which needs count * sizeof(wm_gemm_problem) bytes. Hopper is faster
     * with count * WM_LISTED_PROBLEM_BYTES, at a multiple of 128. */
    int64_t count;
    const wm_tensor *a, *b, *c, *d;
    void *workspace;
    int64_t workspace_bytes;
    wm_tensor status;           /* optional, as in wm_fp8_gemm_args */
    const double *alpha, *beta; /* these four as in wm_gemm_args */
    double slope;
    int64_t activation;
} wm_grouped_gemm_args;

WM_API wm_status wm_grouped_gemm(const wm_grouped_gemm_args *args, const wm_options *options, void *stream);

/* ---- Padded segments ---- */

/* Rounds each segment's rows up to a multiple, and gives where the segments and their rows then lie, from row 0. */
typedef struct {
    uint32_t struct_size;
    int32_t multiple;         /* from 1 to 65536; M + G * (multiple - 1) may not pass the largest dimension */
    wm_tensor offsets;        /* [G + 1], WM_INT32 or WM_INT64, as for WM_OFFSETS */
    wm_tensor padded_offsets; /* [G + 1], either type; -1 from the end of a bad segment on */
    wm_tensor row_map;        /* optional; [M], either type; -1 for a row in no segment */
    wm_tensor status;         /* optional, as in wm_fp8_gemm_args */
} wm_pad_offsets_args;

WM_API wm_status wm_pad_offsets(const wm_pad_offsets_args *args, const wm_options *options, void *stream);

/* ---- The prenorm GEMM of hyper-connections ---- */

/* d[m, n] = sum over k of a[m, k] * tf32(b[n, k]), and squares[m] = sum over k of a[m, k]^2, in one pass over a.
 * tf32 rounds to nearest even. Any M and K work, any N from 1, and any strides.
 *
 * If d and squares start with a dimension S, K is cut into S shares, in blocks of 64 with the larger shares first. Each
 * gets its own sums, for the caller to add. Either way the kernel divides K further where that is faster. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;    /* zero */
    wm_tensor a;       /* [M, K], WM_BF16 */
    wm_tensor b;       /* [N, K], WM_FP32 */
    wm_tensor d;       /* [(S,) M, N], WM_FP32 */
    wm_tensor squares; /* [(S,) M], WM_FP32 */
} wm_prenorm_gemm_args;

WM_API wm_status wm_prenorm_gemm(const wm_prenorm_gemm_args *args, const wm_options *options, void *stream);

/* ---- A mixture-of-experts layer ---- */

enum {
    /* How the gates and the ups of a joined w1 were cut into blocks of B rows. One of these is needed only where I is
     * over B / 2 more than a multiple of B: elsewhere the shape of w1_scale tells, or they are the same. */
    WM_HALVES_APART = 1 << 1,     /* each for itself, as in a checkpoint: w1_scale has 2 * ceil(I / B) rows */
    WM_HALVES_TOGETHER = 1 << 2,  /* as one matrix: it has ceil(2 * I / B) */
    WM_INTERLEAVED = 1 << 3,      /* the rows of w1 and bias1 are a gate, its up, the next gate, ... */
    WM_LIMIT_AFTER = 1 << 4,      /* `limit` caps the activation of g, in place of g */
    WM_WEIGHTS_ON_INPUT = 1 << 5, /* topk_weights multiply x[t], in place of y */
    WM_UNCOMBINED = 1 << 6, /* out is [T, top_k, H], and gets the terms of the sum. topk_weights are then optional. */
};

/* out[t] = factor * sum over j, in order and in FP32, of topk_weights[t, j] * y, where for e = topk_ids[t, j]
 *
 *     g, u = the two halves of w1[e] @ x[t] + bias1[e]
 *     h    = activation(g) * (u + beta), once g is capped at `limit` and u is clamped to it on both sides
 *     y    = w2[e] @ h + bias2[e]
 *
 * SiLU is g * sigmoid(alpha * g). A w1 of I rows has no gate, and then h is activation(g).
 *
 * g, u and y are rounded to BF16, but stay in FP32 if x and the weights are FP16. With FP8 weights, x and h are
 * quantised as by wm_fp8_gemm. With INT8, they are as by wm_linear, once h has been rounded to BF16.
 * With others, both are rounded to the weights' type. Hopper has a more exact way for few
 * tokens, which rounds neither g nor u and quantises nothing. WM_BATCH_INVARIANT rules that way out. With packed
 * weights, x is BF16 or FP16 and stands for their type in these rules, and a GPU may leave g and u unrounded at every
 * size. For few tokens it then does not round y either, and adds in another fixed order.
 *
 * An id of -1 or E is skipped, and so is an expert that expert_map sends to -1; a token with no expert gets zeros. Any
 * other id or place that is out of range makes its token NaN.
 *
 * With `counts` in place of the routing, x and out are [G, M, H], and the first counts[g] rows of out[g] get expert
 * g's y, in out's type and with no factor. Its other rows are treated as by wm_fp8_gemm.
 *
 * Any sizes and strides work, with up to 4096 experts in w1. No tensor of T * top_k rows, or M, may pass 2^37 values.
 */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;               /* WM_POWER_OF_TWO_SCALES, for x and h; and those above */
    wm_tensor x, x_scale;         /* [T, H] of BF16, FP16 or FP32; or FP8 or INT8 like the weights, as in wm_linear */
    wm_tensor w1, w1_scale;       /* [G, 2 * I, H], the gates' rows first; BF16, FP16, or FP8 or INT8 with scales */
    wm_tensor w2, w2_scale;       /* [G, H, I], of the same type */
    wm_tensor topk_ids;           /* [T, top_k], WM_INT32 or WM_INT64 */
    wm_tensor topk_weights;       /* [T, top_k], BF16, FP16 or FP32 */
    wm_tensor expert_map;         /* optional; [E], either index type: each expert's place in w1. Without it E is G. */
    wm_tensor counts;             /* optional; [G], either index type */
    wm_tensor out;                /* x's shape, BF16, FP16 or FP32. It may be the same view as x. */
    wm_tensor status;             /* optional, as in wm_fp8_gemm_args */
    const double *alpha, *factor; /* in host memory; NULL stands for 1 */
    double beta, limit;           /* a limit of 0 stands for none */
    int64_t expected_m;           /* as in wm_fp8_gemm_args */
    void *workspace;              /* required on a GPU */
    int64_t workspace_bytes;
    wm_tensor up, up_scale; /* optional; [G, I, H]. w1 is then the same, and holds only the gates. */
    wm_tensor bias1, bias2; /* optional; [G, 2 * I] or with no gate [G, I], and [G, H]; BF16, FP16 or FP32 */
    wm_tensor static_x_scale, static_h_scale; /* optional, as static_scale in wm_fp8_gemm_args */
    int64_t activation;                       /* WM_SILU, which 0 stands for, WM_GELU, WM_GELU_TANH or WM_RELU2 */
    /* In place of topk_ids and topk_weights, the arguments from which wm_route would make them, with a factor of 1. */
    wm_tensor logits, ranking_bias;
    int64_t top_k, groups, top_groups;
    uint64_t route_flags;
    /* Where these are not 0, the weights are from wm_pack, and have no scales. Either all are packed or none is. */
    int64_t w1_packing, up_packing, w2_packing;
    int64_t precision; /* 0 or WM_IN_FP8 */
    /* Optional, for wm_moe_backward; not with counts or logits. [T * top_k, the rows of the gates and the ups], in the
     * type that g and u are rounded to. It gets them for each choice that is not skipped, in the order of the experts'
     * places, and for one expert in that of the choices. */
    wm_tensor kept;
} wm_moe_args;

/* A plan in `options` is "FIRST;SECOND", for the two GEMMs. Either may be empty. */
WM_API wm_status wm_moe(const wm_moe_args *args, const wm_options *options, void *stream);

/* It depends on the card, and on the arguments as wm_moe_plans looks at them. It never falls as T grows. */
WM_API wm_status wm_moe_workspace(const wm_moe_args *args, const wm_options *options, int64_t *bytes);

enum {
    WM_ADD_TO_D_W1 = 1 << 0, /* d_w1 and d_up are added to, not overwritten */
    WM_ADD_TO_D_W2 = 1 << 1,
};

/* The gradients of a layer's inputs, from that of its result. Sums are in FP32, and in a fixed order.
 *
 * It multiplies in the weights' type, to which it rounds d_out. With WM_IN_FP8, each operand is quantised to E4M3 along
 * the dimension that is summed: weights in blocks of 128 x 128, and the others in blocks of 128 for each row or column.
 * 8-bit and packed weights are decoded, to BF16 and to x's type, and have no gradient. Nor has an 8-bit x. Rounding and
 * quantising count as the identity.
 *
 * An expert with no tokens gets zeros, and so does a skipped choice. An id that is out of range gives NaN for its token
 * and its choice. T * top_k may not pass 2^30.
 *
 * d_w1 and d_w2 hold scratch until they are written, if they have no gaps and are not added to. So the workspace
 * depends on them, and may fall as T grows: ask for each call's. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;
    /* The forward pass's arguments, with the same values in its inputs and in `kept`. Its out and workspace are unused.
     */
    const wm_moe_args *layer;
    wm_tensor d_out; /* out's shape; BF16, FP16 or FP32 */
    /* Each has its input's shape, and any of those types. One that is left out costs nothing. */
    wm_tensor d_x, d_w1, d_up, d_w2, d_bias1, d_bias2, d_topk_weights;
    void *workspace; /* required on a GPU */
    int64_t workspace_bytes;
} wm_moe_backward_args;

/* A plan in `options` has four names, parted by ";", for the GEMMs that give the gradients of h, w2, w1 and x. */
WM_API wm_status wm_moe_backward(const wm_moe_backward_args *args, const wm_options *options, void *stream);
WM_API wm_status wm_moe_backward_workspace(const wm_moe_backward_args *args, const wm_options *options, int64_t *bytes);

/* ---- Routing ---- */

enum {
    WM_SIGMOID_SCORES = 1 << 0, /* a score is the sigmoid of its logit; else the softmax over all E */
    WM_RENORMALIZE = 1 << 1,    /* a token's weights are divided by their sum, before the factor */
};

/* Chooses the top_k experts of highest rank for each token, best first. A weight is the expert's score times `factor`.
 *
 * An expert's rank is its score plus its bias, in FP32; with no bias, its logit. The experts lie in equal groups of
 * neighbours, and only those in the best `top_groups` can be chosen. A group's rank is that of its best expert, or with
 * a bias the sum of its best two. Ties go to the lower id, of groups as of experts.
 *
 * A token's ids are always distinct and in range. All of its weights are NaN if any of its logits or the bias is NaN;
 * if its softmax has plus infinity or only minus infinity; or if it is renormalised and only minus infinity is chosen.
 * Scores that merely underflow are renormalised rightly. Any strides are right. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;
    wm_tensor logits;     /* [T, E], WM_BF16, WM_FP16 or WM_FP32; E up to 4096 */
    wm_tensor bias;       /* optional; [E], any of those types */
    wm_tensor weights;    /* [T, top_k], WM_FP32 */
    wm_tensor ids;        /* [T, top_k], WM_INT32 */
    const double *factor; /* NULL for 1 */
    int64_t groups;       /* divides E; up to 32; 0 counts as 1 */
    int64_t top_groups;   /* they hold at least top_k experts; 0 counts as 1 */
} wm_route_args;

WM_API wm_status wm_route(const wm_route_args *args, const wm_options *options, void *stream);

/* The gradient of wm_route's logits, from that of its weights. The choice of experts counts as fixed, so the bias and
 * the groups play no part, and have no gradient. A token whose ids are out of range or not distinct gets NaN, and is
 * reported as WM_BAD_ID. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags; /* these three as wm_route was given them */
    wm_tensor logits;
    const double *factor;
    wm_tensor ids;          /* [T, top_k], WM_INT32 or WM_INT64 */
    wm_tensor grad_weights; /* [T, top_k], WM_BF16, WM_FP16 or WM_FP32 */
    wm_tensor grad_logits;  /* [T, E], any of those types */
    wm_tensor status;       /* optional, as in wm_fp8_gemm_args */
} wm_route_backward_args;

WM_API wm_status wm_route_backward(const wm_route_backward_args *args, const wm_options *options, void *stream);

/* ---- The logits of multi-query attention ---- */

enum {
    WM_FILL_LOGITS = 1 << 0,     /* what lies outside a query's range gets minus infinity; else it is not written */
    WM_COMPRESS_LOGITS = 1 << 1, /* column 0 is the first key of each query's range */
};

/* logits[m, n] = key_scale[n] * sum over h of weights[m, h] * relu(q[m, h] . keys[n]), for starts[m] <= n < ends[m]
 *
 * This is the indexer of DeepSeek-V3.2. A range is clamped to the keys that exist. One that passes the columns of
 * logits, or the pages of its sequence, makes its whole row NaN, and is reported as WM_BAD_COUNT.
 *
 * With `pages` [B, P], the queries belong to B sequences in equal shares. keys is then [pages, S, D], key_scale is
 * [pages, S], and key n of sequence b is keys[pages[b, n / S], n % S]. A page that does not exist gives NaN, and is
 * reported as WM_BAD_ID.
 *
 * A GPU needs up to 128 heads; D up to 128; D and S in multiples of 16; stride 1 along D and along the columns of
 * logits; and the addresses and other strides of q and keys in multiples of 16 bytes. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;
    wm_tensor q;         /* [M, heads, D], WM_E4M3 */
    wm_tensor keys;      /* [N, D], WM_E4M3 */
    wm_tensor key_scale; /* [N], WM_FP32 */
    wm_tensor weights;   /* [M, heads], BF16, FP16 or FP32 */
    wm_tensor starts;    /* optional; [M], WM_INT32 or WM_INT64; not with pages */
    wm_tensor ends;      /* [M], likewise */
    wm_tensor pages;     /* optional; likewise */
    wm_tensor logits;    /* [M, any number of columns], BF16, FP16 or FP32 */
    wm_tensor status;    /* optional, as in wm_fp8_gemm_args */
} wm_mqa_logits_args;

WM_API wm_status wm_mqa_logits(const wm_mqa_logits_args *args, const wm_options *options, void *stream);

/* ---- Convolution ---- */

enum {
    WM_FPROP = 1, /* y from x and w */
    WM_DGRAD = 2, /* the gradient of x, from w and the gradient of y */
    WM_WGRAD = 3, /* the gradient of w, from x and the gradient of y */
};

/* How the sums are cut into slices. Each gives repeatable bits. */
enum {
    WM_SERIAL = 1,   /* one kernel adds them in order, with no workspace. It has up to 8 on Hopper, and elsewhere 1. */
    WM_PARALLEL = 2, /* they go to the workspace, and a second kernel adds them */
};

/* y[n, k, p, q] = sum over c, r and s of w[k, c, r, s] * x[n, c, p * stride[0] - padding[0] + r * dilation[0],
 *                                                                q * stride[1] - padding[1] + s * dilation[1]]
 *
 * with zeros outside x. The pass names the tensor that is written: activation(alpha * sum + bias + beta * c), in the
 * types of wm_gemm other than FP8. Any strides are right. Full speed needs stride 1 along the channels, their number
 * and all addresses and other strides in multiples of 16 bytes; or x to have at most 8 channels, in any strides. Other
 * tensors are copied, as by wm_gemm.
 *
 * No stride, dilation or padded height or width may pass 2^29. The pixels of all images count as one dimension, and
 * so do R * S * C and R * S * K. */
typedef struct {
    uint32_t struct_size;
    int32_t pass;   /* WM_FPROP, ... */
    wm_tensor x;    /* [N, C, H, W] */
    wm_tensor w;    /* [K, C, R, S] */
    wm_tensor y;    /* [N, K, P, Q], with P = (H + 2 * padding[0] - (R - 1) * dilation[0] - 1) / stride[0] + 1 */
    wm_tensor c;    /* optional; broadcasts to the result's shape; may be the same view; not read if beta is 0 */
    wm_tensor bias; /* optional; along the result's second dimension */
    int64_t stride[2], padding[2], dilation[2];
    const double *alpha, *beta; /* these four as in wm_gemm_args */
    double slope;
    int32_t activation;
    int32_t split_k_mode;   /* WM_SERIAL, WM_PARALLEL, or 0 for the planner's choice; the CPU ignores it */
    int64_t split_k_slices; /* the most slices, or 0 for the planner's choice */
    void *workspace;        /* optional, as in wm_gemm_args. wgrad is often many times slower without one. */
    int64_t workspace_bytes;
    uint64_t flags; /* WM_TF32 */
} wm_conv2d_args;

WM_API wm_status wm_conv2d(const wm_conv2d_args *args, const wm_options *options, void *stream);

/* As wm_gemm_workspace. With a number of parallel slices, it is about that many FP32 results. */
WM_API wm_status wm_conv2d_workspace(const wm_conv2d_args *args, const wm_options *options, int64_t *bytes);

/* ---- Quantisers and scale layouts ---- */

enum { WM_POWER_OF_TWO_SCALES = 1 << 0 };

/* For each block of x: scale = largest magnitude / (largest value of data's type), but at least 2^-126, and rounded up
 * to a power of two if asked; and data = x * (1 / scale), rounded to nearest even. A NaN stays NaN and is left out of
 * the scale. An infinity makes its block's scale infinite. INT8's largest value is 127, and there a NaN becomes the
 * scale. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;
    wm_tensor x;     /* [(G,) R, C], WM_BF16, WM_FP16 or WM_FP32; or FP8, with x_scale */
    wm_tensor data;  /* x's shape, WM_E4M3, WM_E5M2 or WM_INT8 */
    wm_tensor scale; /* [(G,) ceil(R / block_rows), ceil(C / block_cols)], WM_FP32 */
    /* Any positive sizes. x is read once for FP8's 1 x 128, 128 x 128 and 128 x 1, and INT8's rows of up to 32768. */
    int64_t block_rows, block_cols;
    /* To requantise FP8, as for WM_POWER_OF_TWO_SCALES: x's own scales, in scale's shape, FP32, BF16 or FP16. */
    wm_tensor x_scale;
    double least_maximum; /* stands for a block's largest magnitude where that is less */
} wm_quantize_args;

WM_API wm_status wm_quantize(const wm_quantize_args *args, const wm_options *options, void *stream);

/* out = each weight times its scales, in FP32, and then rounded. Any strides are right. Full speed needs K in multiples
 * of 16, stride 1 along it, and addresses and other strides in multiples of 16 bytes. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;       /* zero */
    wm_tensor w, w_scale; /* [(G,) N, K] of FP8 or INT8, with scales as b has in wm_linear */
    wm_tensor out;        /* [(G,) N, K], WM_BF16 or WM_FP16 */
    int64_t w_packing;    /* If it is not 0, w is from wm_pack, and has no w_scale. */
} wm_dequantize_args;

WM_API wm_status wm_dequantize(const wm_dequantize_args *args, const wm_options *options, void *stream);

/* Copies scales to other strides and, where the two types differ, packs or unpacks UE8M0. Packing never rounds:
 * anything but a power of two or zero (which becomes byte 0) is stored as NaN and reported as WM_BAD_SCALE. */
typedef struct {
    uint32_t struct_size;
    uint32_t flags;   /* zero */
    wm_tensor from;   /* [(G,) R, B] of FP32, BF16 or FP16, or [(G,) R, ceil(B / 4)] of WM_INT32 */
    wm_tensor to;     /* likewise, of FP32 or INT32; spare bytes of the last word are zeroed */
    wm_tensor status; /* optional, as in wm_fp8_gemm_args: without it the CPU refuses a bad scale */
} wm_convert_scales_args;

WM_API wm_status wm_convert_scales(const wm_convert_scales_args *args, const wm_options *options, void *stream);

/* ---- Plans and kernels ----
 *
 * These take the arguments of the call they are about, but only look at the alignment of its addresses, which may be
 * NULL. `arch` is "sm_90a", "sm_80" and so on, and then no GPU is needed; or NULL for the tensors' CUDA device. */

typedef struct {
    uint32_t struct_size;
    int32_t blocks, threads, cluster_blocks, shared_bytes;
    int32_t tuned; /* 1 if the tuning file chose it */
    double estimated_us;
    char name[160];   /* for wm_options.plan */
    char reason[160]; /* what bounds its time, or why no faster kernel family can run the problem */
    int64_t workspace_bytes;
} wm_plan_info;

/* Lists the plans that can run the call: the one that would run, then the others, fastest estimate first.
 * Sets *count to their number and fills up to `capacity` of them. plans[0].struct_size gives the array's stride. */
WM_API wm_status wm_fp8_gemm_plans(const wm_fp8_gemm_args *args, const wm_options *options, const char *arch,
                                   wm_plan_info *plans, size_t capacity, size_t *count);
WM_API wm_status wm_gemm_plans(const wm_gemm_args *args, const wm_options *options, const char *arch,
                               wm_plan_info *plans, size_t capacity, size_t *count);
WM_API wm_status wm_linear_plans(const wm_linear_args *args, const wm_options *options, const char *arch,
                                 wm_plan_info *plans, size_t capacity, size_t *count);
WM_API wm_status wm_grouped_gemm_plans(const wm_grouped_gemm_args *args, const wm_options *options, const char *arch,
                                       wm_plan_info *plans, size_t capacity, size_t *count);
WM_API wm_status wm_prenorm_gemm_plans(const wm_prenorm_gemm_args *args, const wm_options *options, const char *arch,
                                       wm_plan_info *plans, size_t capacity, size_t *count);
WM_API wm_status wm_conv2d_plans(const wm_conv2d_args *args, const wm_options *options, const char *arch,
                                 wm_plan_info *plans, size_t capacity, size_t *count);
/* Lists the first GEMM's as "NAME;", and then the second's as ";NAME". Where one kernel does both, the reason
 * of the second's first plan says so. */
WM_API wm_status wm_moe_plans(const wm_moe_args *args, const wm_options *options, const char *arch, wm_plan_info *plans,
                              size_t capacity, size_t *count);
WM_API wm_status wm_moe_backward_plans(const wm_moe_backward_args *args, const wm_options *options, const char *arch,
                                       wm_plan_info *plans, size_t capacity, size_t *count);
WM_API wm_status wm_mqa_logits_plans(const wm_mqa_logits_args *args, const wm_options *options, const char *arch,
                                     wm_plan_info *plans, size_t capacity, size_t *count);

typedef struct {
    uint32_t struct_size;
    int32_t was_cached;
    int64_t cubin_bytes;
    char key[72];   /* names the kernel in the cache, or in the bundle */
    char log[2048]; /* the compiler's report: registers, spills and warnings; empty for a bundled kernel */
    int64_t was_bundled;
} wm_kernel_info;

/* Puts the call's kernels in the disk cache, unless a bundle has them. `info` describes the main one, and may be NULL.
 */
WM_API wm_status wm_fp8_gemm_compile(const wm_fp8_gemm_args *args, const wm_options *options, const char *arch,
                                     wm_kernel_info *info);
WM_API wm_status wm_gemm_compile(const wm_gemm_args *args, const wm_options *options, const char *arch,
                                 wm_kernel_info *info);
WM_API wm_status wm_linear_compile(const wm_linear_args *args, const wm_options *options, const char *arch,
                                   wm_kernel_info *info);
WM_API wm_status wm_grouped_gemm_compile(const wm_grouped_gemm_args *args, const wm_options *options, const char *arch,
                                         wm_kernel_info *info);
WM_API wm_status wm_prenorm_gemm_compile(const wm_prenorm_gemm_args *args, const wm_options *options, const char *arch,
                                         wm_kernel_info *info);
WM_API wm_status wm_conv2d_compile(const wm_conv2d_args *args, const wm_options *options, const char *arch,
                                   wm_kernel_info *info);
WM_API wm_status wm_moe_compile(const wm_moe_args *args, const wm_options *options, const char *arch,
                                wm_kernel_info *info);
WM_API wm_status wm_moe_backward_compile(const wm_moe_backward_args *args, const wm_options *options, const char *arch,
                                         wm_kernel_info *info);
WM_API wm_status wm_route_compile(const wm_route_args *args, const wm_options *options, const char *arch,
                                  wm_kernel_info *info);
WM_API wm_status wm_route_backward_compile(const wm_route_backward_args *args, const wm_options *options,
                                           const char *arch, wm_kernel_info *info);
WM_API wm_status wm_activation_backward_compile(const wm_activation_backward_args *args, const wm_options *options,
                                                const char *arch, wm_kernel_info *info);
WM_API wm_status wm_dequantize_compile(const wm_dequantize_args *args, const wm_options *options, const char *arch,
                                       wm_kernel_info *info);
WM_API wm_status wm_mqa_logits_compile(const wm_mqa_logits_args *args, const wm_options *options, const char *arch,
                                       wm_kernel_info *info);

/* ---- Having kernels ready ---- */

/* Returns 0 to go on. */
typedef int32_t wm_progress(void *context, int64_t done, int64_t total);

enum {
    WM_EVERY_CANDIDATE =
        1 << 0,               /* not only the plans that would be chosen: any tuning file or forced plan may follow */
    WM_FP8_WEIGHTS = 1 << 1,  /* the model runs in FP8, although its configuration does not say so */
    WM_MXFP4_IN_FP8 = 1 << 2, /* its MXFP4 weights are packed, and run, with WM_IN_FP8 */
};

typedef struct {
    uint32_t struct_size;
    uint32_t flags;
    /* UTF-8: either a model's config.json, or lines such as "fp8-gemm --n 4096 --k 7168" with the flags of the
     * `warpmill` program. A line with no --m stands for every M. */
    const char *shapes;
    const char *arch; /* NULL to load the kernels on device_index. Else they are only cached, and no GPU is needed. */
    int64_t device_index;
    int64_t tensor_parallel, expert_parallel; /* GPUs that share a model's layers, and its experts; 0 counts as 1 */
    wm_progress *progress;                    /* optional; is called on the caller's thread */
    void *context;                            /* for it */
    /* In place of shapes and device_index: the kernels of real calls, which their `_compile` gathered with this arch.
     */
    const wm_kernel_set *gathered;
} wm_prepare_args;

/* An empty set. Only one thread may use it at a time. */
WM_API wm_status wm_new_kernel_set(wm_kernel_set **set);
WM_API void wm_free_kernel_set(wm_kernel_set *set);

/* Compiles, on all CPUs, every kernel that the shapes can need. It allocates no operands. `count` gets the number of
 * kernels, and may be NULL. */
WM_API wm_status wm_prepare(const wm_prepare_args *args, int64_t *count);

/* From now on, kernels are taken from this folder, which `warpmill bundle` wrote, before they are compiled. Each file
 * is checked when it is first needed. WM_UNSUPPORTED if the folder holds another version's kernels.
 * In a process that has bundles and no compiler, the planner keeps to their kernels where it can. */
WM_API wm_status wm_add_bundle(const char *folder);

#ifdef __cplusplus
}
#endif
#endif
