/* warpmill._core: the C API with positional arguments. _core.pyi has the signatures. */
#include "calls.h"
#include "prepare.h"

static PyObject *fp8_gemm(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    wm_fp8_gemm_args x;
    call c = {&fp8_gemm_operation, &x, .first = &x.a};
    PyObject *b_object;
    x.struct_size = sizeof x;
    if (!has_count(count, 12) || !read_small_integer(v[0], "layout", &x.layout) ||
        !read_operand(v[1], "a", "a_scale", &x.a, &x.a_scale, &c.first_object) ||
        !read_operand(v[2], "b", "b_scale", &x.b, &x.b_scale, &b_object) || !read_tensor(v[3], "d", &x.d) ||
        !read_tensor(v[4], "c", &x.c) || !read_tensor(v[5], "bias", &x.bias) || !read_tensor(v[6], "index", &x.index) ||
        !read_tensor(v[7], "status", &x.status) || !read_integer(v[8], "b_scale_rows", &x.b_scale_rows) ||
        !read_integer(v[9], "expected_m", &x.expected_m) || !read_integer(v[10], "alignment", &x.start_alignment) ||
        !read_options(v[11], &c.options, &c.inquiry))
        return NULL;
    return finish_call(&c);
}

typedef struct {
    double alpha, beta, slope;
    int32_t activation, flags;
} formula;

/* A tuple of those five. */
static bool read_formula(PyObject *object, formula *f) {
    return has_count(PyTuple_Size(object), 5) && read_number(PyTuple_GetItem(object, 0), "alpha", &f->alpha) &&
           read_number(PyTuple_GetItem(object, 1), "beta", &f->beta) &&
           read_number(PyTuple_GetItem(object, 2), "negative_slope", &f->slope) &&
           read_small_integer(PyTuple_GetItem(object, 3), "activation", &f->activation) &&
           read_small_integer(PyTuple_GetItem(object, 4), "flags", &f->flags);
}

static PyObject *gemm(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    formula f;
    wm_gemm_args x = {sizeof x, .alpha = &f.alpha, .beta = &f.beta};
    call c = {&gemm_operation, &x, .first = &x.a};
    PyObject *b_object;
    if (!has_count(count, 14) || !read_small_integer(v[0], "layout", &x.layout) ||
        !read_operand(v[1], "a", "a_scale", &x.a, &x.a_scale, &c.first_object) ||
        !read_operand(v[2], "b", "b_scale", &x.b, &x.b_scale, &b_object) || !read_tensor(v[3], "d", &x.d) ||
        !read_tensor(v[4], "c", &x.c) || !read_tensor(v[5], "bias", &x.bias) || !read_tensor(v[6], "index", &x.index) ||
        !read_tensor(v[7], "weight_index", &x.weight_index) || !read_tensor(v[8], "status", &x.status) ||
        !read_formula(v[9], &f) || !read_small_integer(v[10], "schedule", &x.schedule) ||
        !read_integer(v[11], "expected_m", &x.expected_m) || !read_integer(v[12], "alignment", &x.start_alignment) ||
        !read_options(v[13], &c.options, &c.inquiry))
        return NULL;
    x.slope = f.slope;
    x.activation = f.activation;
    x.flags = (uint32_t)f.flags;
    if (c.inquiry) {
        x.workspace_bytes = INT64_MAX;
    } else if (x.layout == WM_DENSE && x.a.device == WM_CUDA) {
        const wm_status status = wm_gemm_workspace(&x, &c.options, &x.workspace_bytes);
        if (status != WM_OK)
            return raise_status(status);
    }
    return finish_call_with_workspace(&c, x.workspace_bytes, &x.workspace);
}

/* The arguments that both forms of a grouped GEMM end with: status, formula and options. */
static bool read_grouped_ending(PyObject *const *v, formula *f, wm_grouped_gemm_args *x, call *c) {
    if (!read_tensor(v[0], "status", &x->status) || !read_formula(v[1], f) ||
        !read_options(v[2], &c->options, &c->inquiry))
        return false;
    x->alpha = &f->alpha;
    x->beta = &f->beta;
    x->slope = f->slope;
    x->activation = f->activation;
    x->flags = (uint32_t)f->flags;
    return true;
}

static PyObject *grouped_gemm(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    formula f;
    wm_grouped_gemm_args x = WM_INIT(wm_grouped_gemm_args);
    call c = {.operation = &grouped_gemm_operation, .args = &x};
    PyObject *result = NULL;
    if (has_count(count, 7) && (x.count = PyList_Size(v[0])) >= 0 && read_tensors(v[0], "a", x.count, &x.a) &&
        read_tensors(v[1], "b", x.count, &x.b) && read_tensors(v[2], "c", x.count, &x.c) &&
        read_tensors(v[3], "d", x.count, &x.d) && read_grouped_ending(v + 4, &f, &x, &c)) {
        c.first = x.a;
        c.first_object = x.count ? PyList_GetItem(v[0], 0) : NULL;
        x.workspace_bytes = x.count * (int64_t)sizeof(wm_gemm_problem);
        result = finish_call_with_workspace(&c, x.workspace_bytes, &x.workspace);
    }
    const wm_tensor *lists[] = {x.a, x.b, x.c, x.d};
    for (int i = 0; i < 4; i++)
        PyMem_Free((void *)lists[i]);
    return result;
}

static PyObject *grouped_gemm_table(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    formula f;
    wm_grouped_gemm_args x = WM_INIT(wm_grouped_gemm_args);
    call c = {&grouped_gemm_operation, &x, .first = &x.table};
    long long sizes[3];
    if (!has_count(count, 6) || !read_tensor(c.first_object = v[0], "table", &x.table) ||
        !PyArg_ParseTuple(v[1], "iiii", &x.a_type, &x.b_type, &x.c_type, &x.d_type) ||
        !PyArg_ParseTuple(v[2], "LLL;expected_size must be three integers", &sizes[0], &sizes[1], &sizes[2]) ||
        !read_grouped_ending(v + 3, &f, &x, &c))
        return NULL;
    x.expected_m = sizes[0];
    x.expected_n = sizes[1];
    x.expected_k = sizes[2];
    return finish_call(&c);
}

static PyObject *prenorm_gemm(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    wm_prenorm_gemm_args x = WM_INIT(wm_prenorm_gemm_args);
    call c = {&prenorm_gemm_operation, &x, .first = &x.a};
    if (!has_count(count, 5) || !read_tensor(c.first_object = v[0], "a", &x.a) || !read_tensor(v[1], "b", &x.b) ||
        !read_tensor(v[2], "d", &x.d) || !read_tensor(v[3], "squares", &x.squares) ||
        !read_options(v[4], &c.options, &c.inquiry))
        return NULL;
    return finish_call(&c);
}

/* A tuple of two integers. */
static bool read_pair(PyObject *object, const char *name, int64_t *pair) {
    return has_count(PyTuple_Size(object), 2) && read_integer(PyTuple_GetItem(object, 0), name, &pair[0]) &&
           read_integer(PyTuple_GetItem(object, 1), name, &pair[1]);
}

/* The two tensors that the pass reads come first, and then the one that it writes. */
static PyObject *conv2d(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    formula f;
    wm_conv2d_args x = {sizeof x, .alpha = &f.alpha, .beta = &f.beta};
    call c = {&conv2d_operation, &x, .first = &x.x};
    if (!has_count(count, 13) || !read_small_integer(v[0], "pass", &x.pass) ||
        !read_tensor(c.first_object = v[x.pass == WM_DGRAD ? 3 : 1], "x", &x.x) ||
        !read_tensor(v[x.pass == WM_FPROP   ? 2
                       : x.pass == WM_DGRAD ? 1
                                            : 3],
                     "w", &x.w) ||
        !read_tensor(v[x.pass == WM_FPROP ? 3 : 2], "y", &x.y) || !read_tensor(v[4], "c", &x.c) ||
        !read_tensor(v[5], "bias", &x.bias) || !read_pair(v[6], "stride", x.stride) ||
        !read_pair(v[7], "padding", x.padding) || !read_pair(v[8], "dilation", x.dilation) || !read_formula(v[9], &f) ||
        !read_small_integer(v[10], "split_k_mode", &x.split_k_mode) ||
        !read_integer(v[11], "split_k_slices", &x.split_k_slices) || !read_options(v[12], &c.options, &c.inquiry))
        return NULL;
    x.slope = f.slope;
    x.activation = f.activation;
    x.flags = (uint32_t)f.flags;
    if (c.inquiry) {
        x.workspace_bytes = INT64_MAX;
    } else if (x.x.device == WM_CUDA) {
        const wm_status status = wm_conv2d_workspace(&x, &c.options, &x.workspace_bytes);
        if (status != WM_OK)
            return raise_status(status);
    }
    return finish_call_with_workspace(&c, x.workspace_bytes, &x.workspace);
}

static PyObject *moe(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    double alpha, factor;
    wm_moe_args x = {sizeof x, .alpha = &alpha, .factor = &factor};
    call c = {&moe_operation, &x, .first = &x.x};
    PyObject *unused;
    if (!has_count(count, 16) || !read_operand(v[0], "x", "x_scale", &x.x, &x.x_scale, &c.first_object) ||
        !read_operand(v[1], "w1", "w1_scale", &x.w1, &x.w1_scale, &unused) ||
        !read_operand(v[2], "w2", "w2_scale", &x.w2, &x.w2_scale, &unused) ||
        !read_tensor(v[3], "topk_ids", &x.topk_ids) || !read_tensor(v[4], "topk_weights", &x.topk_weights) ||
        !read_tensor(v[5], "expert_map", &x.expert_map) || !read_tensor(v[6], "counts", &x.counts) ||
        !read_tensor(v[7], "out", &x.out) || !read_tensor(v[8], "status", &x.status) ||
        !read_number(v[9], "alpha", &alpha) || !read_number(v[10], "beta", &x.beta) ||
        !read_number(v[11], "limit", &x.limit) || !read_number(v[12], "factor", &factor) ||
        !read_integer(v[14], "expected_m", &x.expected_m) || !read_options(v[15], &c.options, &c.inquiry))
        return NULL;
    x.flags = v[13] == Py_True ? WM_POWER_OF_TWO_SCALES : 0;
    int64_t bytes;
    const wm_status status = wm_moe_workspace(&x, &c.options, &bytes);
    if (status != WM_OK)
        return raise_status(status);
    x.workspace_bytes = bytes;
    return finish_call_with_workspace(&c, bytes, &x.workspace);
}

static PyObject *mqa_logits(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    wm_mqa_logits_args x = WM_INIT(wm_mqa_logits_args);
    call c = {&mqa_logits_operation, &x, .first = &x.q};
    PyObject *unused;
    if (!has_count(count, 11) || !read_tensor(c.first_object = v[0], "q", &x.q) ||
        !read_operand(v[1], "keys", "key_scale", &x.keys, &x.key_scale, &unused) ||
        !read_tensor(v[2], "weights", &x.weights) || !read_tensor(v[3], "starts", &x.starts) ||
        !read_tensor(v[4], "ends", &x.ends) || !read_tensor(v[5], "pages", &x.pages) ||
        !read_tensor(v[6], "logits", &x.logits) || !read_tensor(v[7], "status", &x.status) ||
        !read_options(v[10], &c.options, &c.inquiry))
        return NULL;
    x.flags = (v[8] == Py_True ? WM_FILL_LOGITS : 0) | (v[9] == Py_True ? WM_COMPRESS_LOGITS : 0);
    return finish_call(&c);
}

static PyObject *pad_offsets(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    wm_pad_offsets_args x = WM_INIT(wm_pad_offsets_args);
    void *stream;
    if (!has_count(count, 5) || !read_tensor(v[0], "offsets", &x.offsets) ||
        !read_small_integer(v[1], "multiple", &x.multiple) || !read_tensor(v[2], "padded_offsets", &x.padded_offsets) ||
        !read_tensor(v[3], "row_map", &x.row_map) || !read_tensor(v[4], "status", &x.status) ||
        !current_stream(v[0], &x.offsets, &stream))
        return NULL;
    CALL_OR_RAISE(wm_pad_offsets(&x, NULL, stream));
    Py_RETURN_NONE;
}

static PyObject *quantize(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    wm_quantize_args x = WM_INIT(wm_quantize_args);
    wm_options options;
    PyObject *x_object, *data_object;
    void *stream;
    if (!has_count(count, 6) || !read_operand(v[0], "x", "x_scale", &x.x, &x.x_scale, &x_object) ||
        !read_operand(v[1], "data", "scale", &x.data, &x.scale, &data_object) ||
        !read_integer(v[2], "block[0]", &x.block_rows) || !read_integer(v[3], "block[1]", &x.block_cols) ||
        !read_options(v[5], &options, NULL) || !current_stream(x_object, &x.x, &stream))
        return NULL;
    x.flags = v[4] == Py_True ? WM_POWER_OF_TWO_SCALES : 0;
    CALL_OR_RAISE(wm_quantize(&x, &options, stream));
    Py_RETURN_NONE;
}

static PyObject *convert_scales(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    wm_convert_scales_args x = WM_INIT(wm_convert_scales_args);
    void *stream;
    if (!has_count(count, 3) || !read_tensor(v[0], "from", &x.from) || !read_tensor(v[1], "to", &x.to) ||
        !read_tensor(v[2], "status", &x.status) || !current_stream(v[0], &x.from, &stream))
        return NULL;
    CALL_OR_RAISE(wm_convert_scales(&x, NULL, stream));
    Py_RETURN_NONE;
}

static PyObject *version(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module, (void)v, (void)count;
    return PyUnicode_FromFormat("%u.%u.%u", wm_version() / 10000, wm_version() / 100 % 100, wm_version() % 100);
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL}
static PyMethodDef methods[] = {METHOD(fp8_gemm),
                                METHOD(gemm),
                                METHOD(grouped_gemm),
                                METHOD(grouped_gemm_table),
                                METHOD(prenorm_gemm),
                                METHOD(conv2d),
                                METHOD(moe),
                                METHOD(mqa_logits),
                                METHOD(pad_offsets),
                                METHOD(quantize),
                                METHOD(convert_scales),
                                METHOD(prepare),
                                METHOD(add_bundle),
                                METHOD(version),
                                {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "warpmill._core", .m_methods = methods};

PyMODINIT_FUNC PyInit__core(void) { return PyModuleDef_Init(&definition); }
