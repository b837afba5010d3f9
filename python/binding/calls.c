#include "calls.h"

#define DEFINE_RUN_AND_COMPILE(name)                                                                                   \
    static wm_status run_##name(const void *args, const wm_options *options, void *stream) {                           \
        return wm_##name(args, options, stream);                                                                       \
    }                                                                                                                  \
    static wm_status compile_##name(const void *args, const wm_options *options, const char *arch,                     \
                                    wm_kernel_info *info) {                                                            \
        return wm_##name##_compile(args, options, arch, info);                                                         \
    }

#define DEFINE_OPERATION(name)                                                                                         \
    DEFINE_RUN_AND_COMPILE(name)                                                                                       \
    static wm_status plan_##name(const void *args, const wm_options *options, const char *arch, wm_plan_info *plans,   \
                                 size_t capacity, size_t *count) {                                                     \
        return wm_##name##_plans(args, options, arch, plans, capacity, count);                                         \
    }                                                                                                                  \
    const operation name##_operation = {run_##name, plan_##name, compile_##name}

DEFINE_OPERATION(fp8_gemm);
DEFINE_OPERATION(gemm);
DEFINE_OPERATION(grouped_gemm);
DEFINE_OPERATION(prenorm_gemm);
DEFINE_OPERATION(conv2d);
DEFINE_OPERATION(moe);
DEFINE_RUN_AND_COMPILE(mqa_logits)
const operation mqa_logits_operation = {run_mqa_logits, NULL, compile_mqa_logits};

static PyObject *list_plans(const call *c, const char *arch) {
    size_t total = 0;
    if (!c->operation->plans)
        return PyErr_Format(PyExc_ValueError, "the call has one kernel, and no plans");
    CALL_OR_RAISE(c->operation->plans(c->args, &c->options, arch, NULL, 0, &total));
    wm_plan_info *plans = PyMem_Calloc(total, sizeof *plans);
    if (!plans)
        return PyErr_NoMemory();
    plans->struct_size = sizeof *plans;
    const wm_status status = c->operation->plans(c->args, &c->options, arch, plans, total, &total);
    PyObject *list = status == WM_OK ? PyList_New((Py_ssize_t)total) : raise_status(status);
    for (size_t i = 0; list && i < total; i++) {
        const wm_plan_info *p = &plans[i];
        PyObject *item =
            Py_BuildValue("sdsNiiiiL", p->name, p->estimated_us, p->reason, PyBool_FromLong(p->tuned), p->blocks,
                          p->threads, p->cluster_blocks, p->shared_bytes, (long long)p->workspace_bytes);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) != 0)
            Py_CLEAR(list);
    }
    PyMem_Free(plans);
    return list;
}

static PyObject *compile_kernel(const call *c, const char *arch) {
    wm_kernel_info info = WM_INIT(wm_kernel_info);
    CALL_OR_RAISE(c->operation->compile(c->args, &c->options, arch, &info));
    return Py_BuildValue("sNLsN", info.key, PyBool_FromLong(info.was_cached), (long long)info.cubin_bytes, info.log,
                         PyBool_FromLong(info.was_bundled != 0));
}

/* An inquiry is a tuple: whether to compile, the architecture, and a list that takes the answer, or None. */
static PyObject *answer(const call *c) {
    const char *arch;
    if (!has_count(PyTuple_Size(c->inquiry), 3) || !read_text(PyTuple_GetItem(c->inquiry, 1), "arch", &arch))
        return NULL;
    PyObject *found = PyTuple_GetItem(c->inquiry, 0) == Py_True ? compile_kernel(c, arch) : list_plans(c, arch);
    PyObject *answers = PyTuple_GetItem(c->inquiry, 2);
    const bool is_given = found && (answers == Py_None || PyList_Append(answers, found) == 0);
    Py_XDECREF(found);
    return is_given ? Py_NewRef(Py_None) : NULL;
}

PyObject *finish_call(const call *c) {
    void *stream;
    if (c->inquiry)
        return answer(c);
    if (!current_stream(c->first_object, c->first, &stream))
        return NULL;
    CALL_OR_RAISE(c->operation->run(c->args, &c->options, stream));
    Py_RETURN_NONE;
}

/* The allocator hands the memory on only to later work on the same stream, so it can be given back at once. */
PyObject *finish_call_with_workspace(const call *c, int64_t bytes, void **workspace) {
    if (c->inquiry || !bytes || c->first->device != WM_CUDA)
        return finish_call(c);
    PyObject *owner = new_workspace(c->first_object, bytes, workspace);
    PyObject *result = owner ? finish_call(c) : NULL;
    Py_XDECREF(owner);
    return result;
}
