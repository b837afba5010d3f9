/* warpmill._core: the C API with positional arguments. _core.pyi has the signatures. */
#include "tensors.h"

static PyObject *raise_status(wm_status status) {
    PyObject *kind = status == WM_INVALID_ARGUMENT ? PyExc_ValueError
                     : status == WM_UNSUPPORTED    ? PyExc_NotImplementedError
                     : status == WM_OUT_OF_MEMORY  ? PyExc_MemoryError
                     : status == WM_IO_ERROR       ? PyExc_OSError
                                                   : PyExc_RuntimeError;
    return PyErr_Format(kind, "%s", wm_last_error());
}

/* Compiling, launching and CPU work can all block, so the GIL is released. */
#define CALL_OR_RAISE(call)                                                                                            \
    do {                                                                                                               \
        PyThreadState *saved = PyEval_SaveThread();                                                                    \
        const wm_status status = (call);                                                                               \
        PyEval_RestoreThread(saved);                                                                                   \
        if (status != WM_OK)                                                                                           \
            return raise_status(status);                                                                               \
    } while (0)

static bool has_count(Py_ssize_t count, Py_ssize_t wanted) {
    if (count != wanted)
        PyErr_Format(PyExc_TypeError, "%zd arguments were given where %zd are needed", count, wanted);
    return count == wanted;
}

/* None reads as 0. */
static bool read_integer(PyObject *object, const char *name, int64_t *value) {
    *value = object == Py_None ? 0 : PyLong_AsLongLong(object);
    if (*value != -1 || !PyErr_Occurred())
        return true;
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s is %R: it must be an integer of at most 64 bits", name, object);
    return false;
}

static bool read_text(PyObject *object, const char *name, const char **text) {
    *text = NULL;
    if (object == Py_None)
        return true;
    if (PyUnicode_Check(object))
        return (*text = PyUnicode_AsUTF8AndSize(object, NULL)) != NULL;
    PyErr_Format(PyExc_TypeError, "%s is %R: it must be a string or None", name, object);
    return false;
}

/* A tuple (flags, sm_budget, plan). */
static bool read_options(PyObject *object, wm_options *options) {
    int64_t flags = 0;
    *options = (wm_options)WM_INIT(wm_options);
    if (!has_count(PyTuple_Size(object), 3) || !read_integer(PyTuple_GetItem(object, 0), "flags", &flags))
        return false;
    options->flags = (uint32_t)flags;
    return read_integer(PyTuple_GetItem(object, 1), "sm_budget", &options->sm_budget) &&
           read_text(PyTuple_GetItem(object, 2), "plan", &options->plan);
}

enum { GEMM_ARGUMENTS = 11 };

typedef struct {
    wm_fp8_gemm_args args;
    wm_options options;
    PyObject *a_object;
} gemm_call;

static bool read_gemm_call(PyObject *const *v, gemm_call *call) {
    wm_fp8_gemm_args *x = &call->args;
    PyObject *b_object;
    int64_t layout = 0;
    x->struct_size = sizeof *x;
    if (!read_integer(v[0], "layout", &layout))
        return false;
    x->layout = (int32_t)layout;
    return read_operand(v[1], "a", "a_scale", &x->a, &x->a_scale, &call->a_object) &&
           read_operand(v[2], "b", "b_scale", &x->b, &x->b_scale, &b_object) && read_tensor(v[3], "d", &x->d) &&
           read_tensor(v[4], "c", &x->c) && read_tensor(v[5], "bias", &x->bias) &&
           read_tensor(v[6], "index", &x->index) && read_tensor(v[7], "status", &x->status) &&
           read_integer(v[8], "b_scale_rows", &x->b_scale_rows) && read_integer(v[9], "expected_m", &x->expected_m) &&
           read_options(v[10], &call->options);
}

static PyObject *fp8_gemm(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    gemm_call call;
    void *stream;
    if (!has_count(count, GEMM_ARGUMENTS) || !read_gemm_call(v, &call) ||
        !current_stream(call.a_object, &call.args.a, &stream))
        return NULL;
    CALL_OR_RAISE(wm_fp8_gemm(&call.args, &call.options, stream));
    Py_RETURN_NONE;
}

static bool read_inspection(PyObject *const *v, Py_ssize_t count, gemm_call *call, const char **arch) {
    return has_count(count, GEMM_ARGUMENTS + 1) && read_gemm_call(v, call) &&
           read_text(v[GEMM_ARGUMENTS], "arch", arch);
}

static PyObject *fp8_gemm_plans(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    gemm_call call;
    const char *arch;
    size_t total = 0;
    if (!read_inspection(v, count, &call, &arch))
        return NULL;
    CALL_OR_RAISE(wm_fp8_gemm_plans(&call.args, &call.options, arch, NULL, 0, &total));
    wm_plan_info *plans = PyMem_Calloc(total, sizeof *plans);
    if (!plans)
        return PyErr_NoMemory();
    plans->struct_size = sizeof *plans;
    const wm_status status = wm_fp8_gemm_plans(&call.args, &call.options, arch, plans, total, &total);
    PyObject *list = status == WM_OK ? PyList_New((Py_ssize_t)total) : raise_status(status);
    for (size_t i = 0; list && i < total; i++) {
        const wm_plan_info *p = &plans[i];
        PyObject *item = Py_BuildValue("sdsNiiii", p->name, p->estimated_us, p->reason, PyBool_FromLong(p->tuned),
                                       p->blocks, p->threads, p->cluster_blocks, p->shared_bytes);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) != 0)
            Py_CLEAR(list);
    }
    PyMem_Free(plans);
    return list;
}

static PyObject *fp8_gemm_compile(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    gemm_call call;
    const char *arch;
    wm_kernel_info info = WM_INIT(wm_kernel_info);
    if (!read_inspection(v, count, &call, &arch))
        return NULL;
    CALL_OR_RAISE(wm_fp8_gemm_compile(&call.args, &call.options, arch, &info));
    return Py_BuildValue("sNLs", info.key, PyBool_FromLong(info.was_cached), (long long)info.cubin_bytes, info.log);
}

static PyObject *quantize(PyObject *module, PyObject *const *v, Py_ssize_t count) {
    (void)module;
    wm_quantize_args x = WM_INIT(wm_quantize_args);
    wm_options options;
    PyObject *data_object;
    void *stream;
    if (!has_count(count, 6) || !read_tensor(v[0], "x", &x.x) ||
        !read_operand(v[1], "data", "scale", &x.data, &x.scale, &data_object) ||
        !read_integer(v[2], "block[0]", &x.block_rows) || !read_integer(v[3], "block[1]", &x.block_cols) ||
        !read_options(v[5], &options) || !current_stream(v[0], &x.x, &stream))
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
static PyMethodDef methods[] = {METHOD(fp8_gemm),     METHOD(fp8_gemm_plans), METHOD(fp8_gemm_compile),
                                METHOD(quantize),     METHOD(convert_scales), METHOD(version),
                                {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "warpmill._core", .m_methods = methods};

PyMODINIT_FUNC PyInit__core(void) { return PyModuleDef_Init(&definition); }
